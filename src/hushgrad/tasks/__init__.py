"""Learning problems: the sources that they come from, the built-in models, and training one to a release."""

from typing import TYPE_CHECKING

from hushgrad import lazy

if TYPE_CHECKING:
    from hushgrad.tasks.fitting import fit_preprocessor
    from hushgrad.tasks.pipeline import train_task
    from hushgrad.tasks.recipes import Recipe
    from hushgrad.tasks.run_directory import Outcome
    from hushgrad.tasks.settings import Settings
    from hushgrad.tasks.sources import open_task
    from hushgrad.tasks.task import Task

__all__ = ["Outcome", "Recipe", "Settings", "Task", "fit_preprocessor", "open_task", "train_task"]

# Reading a table needs no torch.
__getattr__ = lazy.exports(
    __name__,
    {
        "Outcome": "run_directory",
        "Recipe": "recipes",
        "Settings": "settings",
        "Task": "task",
        "open_task": "sources",
        "fit_preprocessor": "fitting",
        "train_task": "pipeline",
    },
)
