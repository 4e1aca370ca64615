"""What a real run would promise, for an analysis that studies only its training steps."""

from dataclasses import replace

from hushgrad.accounting import Guarantee
from hushgrad.tasks import Settings, Task
from hushgrad.tasks.fitting import planned_guarantee
from hushgrad.tasks.plan import resolve_plan
from hushgrad.training.distributed import Ranks


def release_guarantee(task: Task, settings: Settings) -> Guarantee | None:
    """Return the guarantee of an unseeded run with the task's queries, or None if the task asks none."""
    if not task.asks_queries:
        return None
    population = settings.population(task)
    plan = resolve_plan(task, settings, len(population), Ranks())
    return planned_guarantee(plan, task, replace(settings, insecure_seed=None), population.unit)
