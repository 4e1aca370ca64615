"""Federated evaluation: each site noises one bounded sum over its held-out data, and the coordinator adds them up."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from hushgrad.accounting import Federation, Guarantee, Site
from hushgrad.accounting.plan import delta_for
from hushgrad.data import Population
from hushgrad.deployment.manifest import Manifest
from hushgrad.errors import DataError, SettingError
from hushgrad.evaluation.metric_vector import AUC, MetricVector, auc_bin_count
from hushgrad.evaluation.metrics import accuracy, as_metric, bounded_loss, count_classes
from hushgrad.evaluation.private import Evaluation, evaluation_noise
from hushgrad.mechanism.assumptions import NO_TRAINING, Public, Trusted
from hushgrad.mechanism.statistics import BoundedSum, NoisedSums
from hushgrad.tasks.table_predictions import labelled
from hushgrad.tasks.task import Task

_WIRE_TYPE = np.dtype("<f8")
# The size of the held-out data is private. Its bins are chosen for this fraction of the declared training data.
_ASSUMED_HELD_OUT_FRACTION = 0.25


def default_metrics(task: Task) -> list[str]:
    """Return the names of the metrics for `task`. Without data, only a built-in model is known to be a classifier."""
    classes = len(task.description.get("class_names") or ())
    if not classes:
        return ["loss"]
    return ["accuracy", AUC] if classes == 2 else ["accuracy"]


class FederatedEvaluation:
    """Both sides of the manifest's evaluation, for a run whose training has the guarantee `training`.

    Attributes:
        guarantee: What the evaluation alone costs.
    """

    def __init__(self, manifest: Manifest, task: Task, training: Guarantee) -> None:
        spec = manifest["evaluation"]
        count = len(manifest.sites)
        self._task = task
        self._task_is_built_in = manifest["task"]["kind"] != "file"
        self._names = spec.get("metrics", default_metrics(task))
        self._noise_multiplier = manifest["noise"]["evaluation"]
        known = {"accuracy": accuracy(task.scores), "loss": bounded_loss(task.loss)}
        metrics = {name: known[name] for name in self._names if name != AUC}
        if not metrics:
            raise SettingError(f"evaluation's metrics must hold 'accuracy' or 'loss' beside {AUC!r}.")
        size = math.ceil(training.dataset_size * _ASSUMED_HELD_OUT_FRACTION)
        bins = auc_bin_count(size, self._noise_multiplier * math.sqrt(count)) if AUC in self._names else 0
        self._layout = MetricVector(metrics=metrics, groups=0, by_class=False, size=None, bins=bins, scores=task.scores)
        events = (self._noise().event,)
        sites = training.sites or (Site(name="each client", size=1, events=events, count=count),)
        federation = Federation(
            trust="local",
            rounds=1,
            sites=tuple(replace(site, events=events) for site in sites),
            sites_per_person=training.sites_per_person,
        )
        self.guarantee = replace(
            training,
            events=events,
            delta=delta_for(training.dataset_size, spec["delta"]),
            federation=federation,
            trust=Trusted.OWN_MACHINE_FOR_EVALUATION.value,
            initial_weights=NO_TRAINING,
            public=(Public.METRICS.value, "which sites answered"),
            run_id=manifest.digest[32:],
        )

    def labelled_rows(self, held_out: Population) -> Population:
        """Return `held_out` without the rows whose label is missing or unknown, which are not scored.

        Labels are known to be such only in a pair of tensors, for a built-in model or a classifier of (x, y).
        """
        data = held_out.records.source
        is_pair = isinstance(data, tuple) and len(data) == 2 and all(isinstance(part, Tensor) for part in data)
        is_plain_classifier = "accuracy" in self._names and self._task.scores is None
        if not is_pair or data[1].ndim != 1 or not (self._task_is_built_in or is_plain_classifier):
            return held_out
        inputs, labels = data
        rows = labelled(labels).nonzero()[:, 0]
        if len(rows) == len(labels):
            return held_out
        if not len(rows):
            raise DataError("No row of this site's test data has a label that the manifest knows. Check its spelling.")
        units = held_out.units
        if units is not None:
            units = replace(units, ids=held_out.unit_of_each[rows.numpy()])
        return Population((inputs.index_select(0, rows), labels[rows]), units)

    def check(self, model: nn.Module, population: Population) -> None:
        """Refuse held-out data or a model that the metrics do not suit."""
        if not len(population):
            raise DataError("This site's test data is empty. Give at least one example.")
        if "loss" in self._names:
            as_metric(bounded_loss(self._task.loss), model, population.records)
        classes = count_classes(model, population.records, self._task.scores)
        if ("accuracy" in self._names and not classes) or (AUC in self._names and classes != 2):
            raise SettingError(
                f"The manifest's metrics are {self._names}, but the model scores {classes or 'no'} classes. Accuracy "
                "needs a classifier, and AUC two classes."
            )

    def statistic(self, model: nn.Module, population: Population) -> BoundedSum:
        """Return a site's sum over its held-out `population`, which has no noise yet."""
        functions = [self._task.scores, self._task.loss]
        return BoundedSum(model, population, self._layout.vector, self._layout.length, functions=functions)

    def noised(self, statistic: BoundedSum) -> bytes:
        """Compute `statistic` and add noise, and return a site's answer. It must have been paid for."""
        return self._noise().release(statistic).numpy().astype(_WIRE_TYPE).tobytes()

    def read(self, answer: bytes) -> Tensor | None:
        """Return the noised sum in a site's `answer`, or None if it cannot be one."""
        if len(answer) != self._layout.length * _WIRE_TYPE.itemsize:
            return None
        values = np.frombuffer(answer, _WIRE_TYPE)
        return torch.tensor(values) if (np.abs(values) < 2**53).all() else None

    def result(self, sums: Sequence[Tensor]) -> Evaluation:
        """Return the estimates, with their intervals, from the noised `sums` of the sites that answered."""
        noise_std = self._noise().std * math.sqrt(len(sums))
        overall, _ = self._layout.read(torch.stack(list(sums)).sum(0), noise_std)
        ranges = {name: (metric.low, metric.high) for name, metric in self._layout.metrics.items()}
        return Evaluation(overall, {}, ranges, self.guarantee)

    def _noise(self) -> NoisedSums:
        return evaluation_noise(self._layout, self._noise_multiplier, None)
