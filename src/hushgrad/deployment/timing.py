"""Holding a site's answers back until a time that does not depend on its records.

The work of a round follows the batch that was drawn, so an answer that left when it was ready would show the
coordinator whether a patient with many rows is there. A site therefore measures, before it joins, how long the largest
workload that the manifest allows takes on made-up records, and sends every answer a fixed multiple of that after it
began to read its data. Where the manifest does not bound the work, the site's operator declares the time.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hushgrad.data import Population, Units
from hushgrad.data.records import Columns, Group, Records
from hushgrad.data.structure import put_together
from hushgrad.deployment.agreement import Agreement
from hushgrad.deployment.manifest import table_columns
from hushgrad.deployment.manifest_schema import EACH_ROW
from hushgrad.errors import SettingError
from hushgrad.federated.messages import Request
from hushgrad.gradients import ClippedGradient
from hushgrad.randomness import Keystream
from hushgrad.randomness.generators import RandomGenerator

MIN_SECONDS = 0.1
MIN_QUERY_SECONDS = 0.5
# Several times what counting or summing one value of one row takes.
_QUERY_SECONDS_PER_VALUE = 1e-6
# The values in a row of features that is whitened.
_FEATURES_PER_ROW = 2000
# A clipped gradient takes at least as long as so many forward passes.
_PASSES_PER_GRADIENT = 3
# For work that no public figure bounds, unless the operator declares a time.
DEFAULT_SECONDS = 1.0
# A deadline is this many times the measured work. A site starts only if its own work leaves the smaller margin.
_MARGIN = 3.0
_MIN_MARGIN = 1.5
# A Poisson batch is larger than its mean plus this many standard deviations about once in 10^8 steps.
_BATCH_STDS = 6
# The held-out data's size is private. It is planned for as so many rows for each declared unit, or for a whole client.
_HELD_OUT_ROWS_PER_UNIT = 4
HELD_OUT_ROWS_PER_CLIENT = 10_000
# Longer passes are timed on so many rows, and scaled up.
_TIMED_HELD_OUT_ROWS = 2048
_TIMED_SLOW_ROWS = 8
_MAX_TIMINGS = 6
_TIMING_SECONDS = 2.0
_ATTEMPTS = 3


@dataclass
class Deadline:
    """The `seconds` that one kind of answer takes, whatever the records. `log` is told if work ever outlasts them."""

    seconds: float
    log: Callable[[str], None]

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Make the block last exactly `seconds`, also if it raises.

        If the machine is so busy that the block takes longer, it lasts a whole multiple of `seconds`, which are then
        doubled, so that overruns stay few and coarse (Askarov, Zhang and Myers, 2010).
        """
        start = time.monotonic()
        try:
            yield
        finally:
            elapsed = time.monotonic() - start
            end = start + self.seconds * max(1, math.ceil(elapsed / self.seconds))
            if elapsed > self.seconds:
                self.seconds *= 2
                self.log(f"An answer took longer than planned. Answers now wait {self.seconds:.3g} seconds.")
            time.sleep(max(0.0, end - time.monotonic()))


class Stopwatch:
    """Times the work of site `number` on workloads of any size. It sends nothing and charges nothing."""

    def __init__(self, agreement: Agreement, number: int) -> None:
        self._agreement = agreement
        self._number = number
        self._setup = agreement.setup
        self._declared_size = agreement.manifest.sites[number].size

    def round_deadline(self, population: Population, declared: float | None) -> float:
        """Return the seconds that each round's answer is to take, which follow from public figures or are `declared`.

        Raises:
            SettingError: if the site's own data would not leave a margin.
        """
        made_up = _zeros_like(population.records)
        seconds = declared or self.planned_round(population)
        largest_unit = 1 if population.owners is None else int(np.bincount(population.owners).max())
        rows_per_unit = min(largest_unit, self._cap(population) or largest_unit)
        records = population.records if made_up is None else made_up
        _check_fits(seconds, partial(self._time_round, records, len(population), rows_per_unit), "a round", "round")
        if self._runs_users_code or made_up is None:
            self._check_every_record(population, seconds)
        return seconds

    def evaluation_deadline(self, held_out: Population, declared: float | None) -> float:
        """Return the seconds that the answer to the evaluation is to take. It raises as `round_deadline` does."""
        seconds = declared or self.planned_evaluation(held_out)
        _check_fits(seconds, partial(self._time_statistic, held_out), "the evaluation", "evaluation")
        return seconds

    def planned_evaluation(self, population: Population) -> float:
        """Return the default time of the evaluation. Of `population`, only public things are read."""
        made_up = _zeros_like(population.records)
        if made_up is None:
            return DEFAULT_SECONDS
        rows = HELD_OUT_ROWS_PER_CLIENT
        if self._declared_size is not None:
            rows = self._declared_size * (1 if population.units is None else _HELD_OUT_ROWS_PER_UNIT)
        batched = _fastest(partial(self._time_evaluation, made_up, rows))
        return max(DEFAULT_SECONDS, _MARGIN * max(batched, self._time_slow_path(made_up, rows)))

    def planned_preprocessing(self) -> float:
        """Return the time of one exchange of the preprocessing. No model exists yet, so the manifest decides it."""
        manifest = self._agreement.manifest
        task = manifest["task"]
        rows = self._declared_size or HELD_OUT_ROWS_PER_CLIENT
        if self._declared_size is not None and manifest["unit"] != EACH_ROW:
            rows *= _HELD_OUT_ROWS_PER_UNIT
        is_plain_table = task["kind"] == "table" and task.keys().isdisjoint({"text", "image"})
        values = len(table_columns(task)[1]) if is_plain_table else _FEATURES_PER_ROW
        return MIN_QUERY_SECONDS + rows * values * _QUERY_SECONDS_PER_VALUE

    def planned_finishing(self, round_seconds: float) -> float:
        """Return the time of one exchange about the trained model, which may pass over all the rows once."""
        if self._declared_size is None:
            return max(MIN_QUERY_SECONDS, round_seconds)
        fraction_in_a_round = self._sample_rate * self._agreement.terms.local_steps(self._number)
        return max(MIN_QUERY_SECONDS, round_seconds / fraction_in_a_round / _PASSES_PER_GRADIENT)

    def planned_round(self, population: Population) -> float:
        """Return the default time of a round. Of `population`, only the shape of a row and the cap are read."""
        made_up = _zeros_like(population.records)
        local = self._agreement.terms.local
        cap = self._cap(population)
        size = self._declared_size or (local.batch_size if local.steps else None)
        if made_up is None or size is None or cap is None:
            return DEFAULT_SECONDS
        seconds = _fastest(partial(self._time_round, made_up, size, cap))
        if self._declared_size is not None:
            steps = self._agreement.terms.local_steps(self._number)
            seconds = max(seconds, self._time_slow_path(made_up, steps * self._max_likely_batch(size) * cap))
        return max(MIN_SECONDS, _MARGIN * seconds)

    @property
    def _runs_users_code(self) -> bool:
        return bool(self._agreement.manifest["task"]["kind"] == "file")

    def _check_every_record(self, population: Population, seconds: float) -> None:
        """Time all the real records. Where the user's code loads or scores them, one may cost far more than most."""
        if self._declared_size is None:
            workloads = self._client_workloads(population.records)
        else:
            workloads = self._silo_workloads(population)
        for time_round in workloads:
            _check_fits(seconds, time_round, "a round", "round")

    def _client_workloads(self, records: Records) -> Iterator[Callable[[], float]]:
        """Functions that each time a round of local training, and that together read every record."""
        local = self._agreement.terms.local
        rows = len(records)
        if local.steps and local.batch_size:
            rows = min(rows, local.steps * local.batch_size)
        for start in range(0, len(records), rows):
            yield partial(self._time_round, _Repeated(records, rows, start), rows, 1)

    def _silo_workloads(self, population: Population) -> Iterator[Callable[[], float]]:
        """Functions that each time a round whose steps all draw one batch, and that together read every record."""
        engine = ClippedGradient(self._setup.model, self._setup.loss, clip=1.0)
        examples = Population(population.records)
        steps = self._agreement.terms.local_steps(self._number)

        def time_round(rows: Tensor) -> float:
            return steps * _timed(partial(engine.of_batch, examples.batch(rows, Keystream())))

        units = math.ceil(self._max_likely_batch(len(population)))
        for rows in _covering_batches(population.unit_of_each, units, self._cap(population)):
            yield partial(time_round, rows)

    @staticmethod
    def _cap(population: Population) -> int | None:
        return 1 if population.units is None else population.units.cap

    @property
    def _sample_rate(self) -> float:
        return self._agreement.terms.plan_of(self._number).sample_rate

    def _max_likely_batch(self, units: int) -> float:
        mean = self._sample_rate * units
        return mean + _BATCH_STDS * math.sqrt(mean * (1 - self._sample_rate))

    def _time_round(self, records: Records, size: int, rows_per_unit: int) -> float:
        """The seconds of one round at a client of `size` examples, or a silo of `size` units that draws its most."""
        data: Records | Population = _Repeated(records, size)
        if self._declared_size is not None:
            units = math.ceil(self._max_likely_batch(size) / self._sample_rate)
            ids = None if rows_per_unit == 1 else Units(np.arange(units).repeat(rows_per_unit))
            data = Population(_Repeated(records, units * rows_per_unit), ids)
        clients = self._agreement.terms.build_clients(self._setup, {self._number: data}, {})
        clients.dry_run(self._number)
        weights = {name: parameter.detach().clone() for name, parameter in clients.parameters.items()}
        return _timed(lambda: [reply.dense() for reply in clients.answer(Request(0, weights), [self._number])])

    def _time_slow_path(self, records: Records, rows: float) -> float:
        """The seconds that `rows` take one at a time, to which one unusual record can force a task file's model."""
        if not self._runs_users_code:
            return 0.0
        engine = ClippedGradient(self._setup.model, self._setup.loss, clip=1.0, microbatch_size=1)
        batch = Population(_Repeated(records, _TIMED_SLOW_ROWS)).batch(torch.arange(_TIMED_SLOW_ROWS), Keystream())
        return _fastest(lambda: _timed(lambda: engine.of_batch(batch))) * rows / _TIMED_SLOW_ROWS

    def _time_evaluation(self, records: Records, rows: int) -> float:
        timed_rows = min(rows, _TIMED_HELD_OUT_ROWS)
        return self._time_statistic(Population(_Repeated(records, timed_rows))) * rows / timed_rows

    def _time_statistic(self, population: Population) -> float:
        assert self._agreement.evaluator is not None
        return _timed(self._agreement.evaluator.statistic(self._agreement.model, population).exact)


class _Repeated(Records):
    """`count` examples that go round `records`, from the one at `start`."""

    def __init__(self, records: Records, count: int, start: int = 0) -> None:
        self.source = records.source
        self._records = records
        self._count = count
        self._start = start

    def __len__(self) -> int:
        return self._count

    def generators(self) -> list[RandomGenerator]:
        return self._records.generators()

    def groups(self, indices: Tensor) -> Iterable[Group]:
        return self._records.groups((self._start + indices) % len(self._records))


def _covering_batches(owners: np.ndarray, units: int, cap: int | None) -> list[Tensor]:
    """All rows, in batches such as a step could draw: those of up to `units` owners, with up to `cap` of each."""
    rows = np.argsort(owners, kind="stable")
    sorted_owners = owners[rows]
    rank_in_unit = np.arange(len(rows)) - np.searchsorted(sorted_owners, sorted_owners)
    batch_of_row = sorted_owners // units * len(rows) + rank_in_unit // (cap or len(rows))
    _, sizes = np.unique(batch_of_row, return_counts=True)
    return list(torch.from_numpy(rows[np.argsort(batch_of_row, kind="stable")]).split(sizes.tolist()))


def _zeros_like(records: Records) -> Records | None:
    """One record of zeros in the shape of all `records`. None unless they are plain tensors, which have one shape."""
    if not isinstance(records, Columns):
        return None
    (first,) = records.groups(torch.tensor([0]))
    if not all(isinstance(column, Tensor) for column in first.columns):
        return None
    return Columns(put_together(first.structure, (column.new_zeros(1, *column.shape[1:]) for column in first.columns)))


def _check_fits(seconds: float, time_own_work: Callable[[], float], work: str, option: str) -> None:
    """Refuse work that leaves no margin in `seconds`. A busy moment must not stop a site, so it has a few tries."""
    if not any(_MIN_MARGIN * time_own_work() <= seconds for _ in range(_ATTEMPTS)):
        raise SettingError(
            f"This site's work for {work} does not fit in the {seconds:.3g} seconds that its answer takes, so the time "
            f"of the answer would tell the coordinator about its records. Give --{option}-seconds ({option}_seconds= "
            "in its Policy) a generous round figure, which the coordinator will learn."
        )


def _fastest(time_work: Callable[[], float]) -> float:
    """The least of a few timings. The first pays for warming up, and any may meet a busy moment."""
    timings = [time_work(), time_work()]
    while len(timings) < _MAX_TIMINGS and sum(timings) < _TIMING_SECONDS:
        timings.append(time_work())
    return min(timings)


def _timed(work: Callable[[], object]) -> float:
    start = time.monotonic()
    work()
    return time.monotonic() - start
