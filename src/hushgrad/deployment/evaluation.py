"""Federated evaluation: one bounded sum over the sites' held-out data, of the model as it is released.

Under distributed trust it is a query: the sites add shares of the noise, and the coordinator sees only the total.
Otherwise each site adds all the noise to its own sum, and the coordinator adds them up.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from hushgrad.accounting import Federation, Guarantee, Site, local_noise
from hushgrad.accounting.plan import delta_for
from hushgrad.accounting.shared_noise import delta_left
from hushgrad.aliases import JsonObject
from hushgrad.data import Population
from hushgrad.deployment.manifest import Manifest
from hushgrad.errors import DataError, SettingError
from hushgrad.evaluation.metric_vector import AUC, MetricVector
from hushgrad.evaluation.metrics import accuracy, as_metric, bounded_loss, count_classes
from hushgrad.evaluation.private import Evaluation, evaluation_noise
from hushgrad.evaluation.score_histogram import auc_bin_count
from hushgrad.federated.trust import TrustModel
from hushgrad.mechanism.assumptions import NO_TRAINING, Public, Trusted
from hushgrad.mechanism.federated_queries import Party
from hushgrad.mechanism.statistics import BoundedSum, NoisedSums
from hushgrad.tables.evaluation import calibrated_scoring
from hushgrad.tasks.table_predictions import Calibration, labelled
from hushgrad.tasks.task import Task

_WIRE_TYPE = np.dtype("<f8")
# The size of the held-out data is private. Its bins are chosen for this fraction of the declared training data.
_ASSUMED_HELD_OUT_FRACTION = 0.25
# The accountant rounds against us, a little differently for a person at several sites.
_SHARED_MARGIN = 1 + 1e-6


def default_metrics(task: Task) -> list[str]:
    """Return the names of the metrics for `task`. Without data, only a built-in model is known to be a classifier."""
    classes = len(task.description.get("class_names") or ())
    if not classes:
        return ["loss"]
    return ["accuracy", AUC] if classes == 2 else ["accuracy"]


def evaluation_multiplier(terms: TrustModel, epsilon: float, delta: float) -> float:
    """Return the noise multiplier at which the evaluation of a run under `terms` costs `epsilon` and `delta`."""
    noise_for = partial(local_noise, epsilon=epsilon, participations=1, adjacency=terms.adjacency)
    if not terms.always_summed:
        return noise_for(delta=delta, sites_per_person=terms.sites_per_person).noise_multiplier
    # A person's sites all move one sum, and part of delta goes to the failures of secure aggregation.
    return terms.sites_per_person * noise_for(delta=delta_left(delta)).noise_multiplier * _SHARED_MARGIN


class FederatedEvaluation:
    """Both sides of the manifest's evaluation, for a run under `terms` whose training has the guarantee `training`.

    Attributes:
        guarantee: What the evaluation alone costs.
        shared: The noise that the sites add in shares, or None if each adds its own.
    """

    def __init__(self, manifest: Manifest, task: Task, terms: TrustModel, training: Guarantee) -> None:
        spec = manifest["evaluation"]
        count = len(manifest.sites)
        self._task = task
        self._task_is_built_in = manifest["task"]["kind"] != "file"
        self._names = spec.get("metrics", default_metrics(task))
        if task.state == "fitted" and self._task_is_built_in:
            # Preprocessing has been paid for, so metrics that do not suit the target that it found are left out.
            suited = {*default_metrics(task), "loss"}
            is_usable = bool(suited.intersection(self._names) - {AUC})
            self._names = [name for name in self._names if name in suited] if is_usable else default_metrics(task)
        self._noise_multiplier = manifest["noise"]["evaluation"]
        # Under a manifest of version 1, each site has been charged for noise of its own.
        is_shared = terms.always_summed and manifest["format_version"] > 1
        self.shared = terms.query_noise([self._noise_multiplier]) if is_shared else None
        known = {"accuracy": accuracy(task.scores), "loss": bounded_loss(task.loss)}
        metrics = {name: known[name] for name in self._names if name != AUC}
        if not metrics:
            raise SettingError(f"evaluation's metrics must hold 'accuracy' or 'loss' beside {AUC!r}.")
        size = math.ceil(training.dataset_size * _ASSUMED_HELD_OUT_FRACTION)
        bins = auc_bin_count(size, self._noise_std(range(count))) if AUC in self._names else 0
        self._layout = MetricVector(metrics=metrics, groups=0, by_class=False, size=None, bins=bins, scores=task.scores)
        events = (self._noise().event,)
        sites = training.sites or (Site(name="each client", size=1, events=events, count=count),)
        federation = Federation(
            trust="local" if self.shared is None else terms.trust,
            rounds=1,
            sites=tuple(replace(site, events=events) for site in sites),
            sites_per_person=training.sites_per_person,
            shared_noise=None if self.shared is None else self.shared.shares(range(count), self._layout.length, 1.0),
        )
        self.guarantee = replace(
            training,
            events=events,
            delta=delta_for(training.dataset_size, spec["delta"]),
            federation=federation,
            trust=(Trusted.OWN_MACHINE_FOR_EVALUATION if self.shared is None else Trusted.MOST_OF_THE_COHORT).value,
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
        # Once preprocessing has been answered, a refusal would tell the coordinator about the records.
        if not len(rows) and self._task.state != "fitted":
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

    def statistic(self, model: nn.Module, population: Population, finishing: JsonObject | None = None) -> BoundedSum:
        """Return a site's sum over its held-out `population`, which has no noise yet.

        A built-in model is scored with the calibration that the `finishing` queries found, if there was one.
        """
        layout = self._layout
        if (calibration := self._calibration(finishing)) is not None:
            loss, scores = calibrated_scoring(calibration, self._task.description)
            known = {"accuracy": accuracy(scores), "loss": bounded_loss(loss)}
            layout = replace(layout, metrics={name: known[name] for name in layout.metrics}, scores=scores)
        functions = [self._task.scores, self._task.loss]
        return BoundedSum(model, population, layout.vector, layout.length, functions=functions)

    def summed(self, statistic: BoundedSum | None, party: Party) -> Tensor:
        """Return the total of the sites' sums with its `shared` noise. A coordinator has no `statistic`."""
        return party.noised_sum(torch.zeros(self._layout.length) if statistic is None else statistic.exact(), 1.0)

    def noised(self, statistic: BoundedSum) -> bytes:
        """Compute `statistic` and add noise, and return a site's answer. It must have been paid for."""
        return self._noise().release(statistic).numpy().astype(_WIRE_TYPE).tobytes()

    def read(self, answer: bytes) -> Tensor | None:
        """Return the noised sum in a site's `answer`, or None if it cannot be one."""
        if len(answer) != self._layout.length * _WIRE_TYPE.itemsize:
            return None
        values = np.frombuffer(answer, _WIRE_TYPE)
        return torch.tensor(values) if (np.abs(values) < 2**53).all() else None

    def result(self, total: Tensor, sites: Sequence[int], finishing: JsonObject) -> Evaluation:
        """Return the estimates, with their intervals, from the noised `total` of the `sites` that answered."""
        noise_std = self._noise_std(sites)
        overall, _ = self._layout.read(total, noise_std)
        ranges = {name: (metric.low, metric.high) for name, metric in self._layout.metrics.items()}
        threshold = (self._calibration(finishing) or Calibration()).threshold
        return Evaluation(overall, {}, ranges, self.guarantee, self._layout.calibration(total, noise_std, threshold))

    def _calibration(self, finishing: JsonObject | None) -> Calibration | None:
        if self._task_is_built_in and finishing and "calibration" in finishing:
            return Calibration(**finishing["calibration"])
        return None

    def _noise_std(self, sites: Sequence[int]) -> float:
        return self._noise_multiplier * math.sqrt(len(sites)) if self.shared is None else self.shared.in_answer(sites)

    def _noise(self) -> NoisedSums:
        return evaluation_noise(self._layout, self._noise_multiplier, None)
