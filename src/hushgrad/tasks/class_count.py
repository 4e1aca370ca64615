"""The number of classes of a source of arrays, when nobody has declared it.

The largest label may be one person's, so the number comes from noised counts, or from a run that already has it.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hushgrad.aliases import FilePath, JsonValue, StateDict
from hushgrad.errors import SettingError
from hushgrad.mechanism.queries import Queries
from hushgrad.tasks.release_files import read_release
from hushgrad.tasks.run_directory import CHECKPOINT, checkpoint_guarantee
from hushgrad.tasks.scatter.preprocessing import ScatterPreprocessing
from hushgrad.tasks.task import Task

MAX_CLASSES = 10_000
NEEDS_CLASSES = "This federated run cannot learn the number of classes. Declare it with --classes."

_KEY = "number of classes"  # in a checkpoint, beside what the features learned
_MIN_SHARE = 0.005
_MAX_SHARE = 0.06
# The budget's fraction is chosen so that the noise on a count is about this fraction of the units.
_NOISE_FRACTION = 0.001
# In standard deviations of the noise.
_MIN_THRESHOLD = 0.5
_MAX_THRESHOLD = 4.0
_CERTAIN = 6.0
_STATEMENT = re.compile(r"the number of classes, (\d+), (.+)")


class ClassCount(NamedTuple):
    """A public number of classes, and where it comes from."""

    number: int
    origin: str

    @property
    def statement(self) -> str:
        """What the guarantee lists as public."""
        return f"the number of classes, {self.number}, {self.origin}"


def earlier_class_count(run: FilePath) -> ClassCount | None:
    """Return the number of classes of the unfinished run in the folder `run`, or else of the release there.

    It is None for an unfinished run that learned the number, as its checkpoint brings that back.
    """
    path = Path(run) / CHECKPOINT
    if not path.parent.exists():
        return ClassCount(_released_count(read_release(run).described), "as in the earlier release")
    if not path.exists():
        return None
    guarantee = checkpoint_guarantee(path)
    stated = next(filter(None, map(_STATEMENT.fullmatch, guarantee.public)), None)
    return None if stated is None else ClassCount(int(stated[1]), stated[2])


def estimate_class_count(counts: np.ndarray, noise_std: float, size: int) -> int:
    """Return how many labels are in use, from a noised count of each label's units. It is at least 2.

    Labels run from 0, so the answer is where the running sum of counts above a threshold peaks. That finds the end of
    many small classes, of which none would stand out alone. The threshold is half the size of a class, within limits,
    if all were of one size. A label beyond a gap counts if the noise could not have made it.
    """
    numbers = np.arange(1, len(counts) + 1)
    totals = np.cumsum(counts)
    equal_classes = numbers[np.argmax((totals - size / 2) / numbers)]  # the least-squares fit
    threshold = np.clip(size / equal_classes / 2, _MIN_THRESHOLD * noise_std, _MAX_THRESHOLD * noise_std)
    peak = numbers[np.argmax(totals - threshold * numbers)]
    return int(numbers[counts > _CERTAIN * noise_std].max(initial=max(peak, 2)))


@dataclass(frozen=True, eq=False)
class ClassCountPreprocessor:
    """A `Preprocessor` that learns the number of classes, and then whatever `features` learns.

    Attributes:
        labels: Each training example's label.
        with_classes: Takes the task and a number of classes, and returns the task for that many.
        features: The model's own preprocessing, if it has any.
    """

    labels: Tensor
    with_classes: Callable[[Task, int], Task]
    features: ScatterPreprocessing | None
    thresholds = False

    def share(self, size: int, deviation: float) -> float:
        return _count_share(size, deviation) + (0 if self.features is None else self.features.share(size, deviation))

    def warm_up(self, device: str | None) -> None:
        if self.features is not None:
            self.features.warm_up(device)

    def learn(self, queries: Queries) -> StateDict:
        noise_std = queries.deviation(1.0)
        share = queries.left * _count_share(queries.size, noise_std) / self.share(queries.size, noise_std)
        counts = queries.counts(self.labels, MAX_CLASSES, share=share).numpy()
        number = estimate_class_count(counts, queries.deviation(share), queries.size)
        return {_KEY: number, **({} if self.features is None else self.features.learn(queries))}

    def unlearned(self) -> StateDict:
        raise SettingError(NEEDS_CLASSES)

    def recall(self, description: Mapping[str, JsonValue], weights: Mapping[str, Tensor]) -> StateDict:
        features = {} if self.features is None else self.features.recall(description, weights)
        return {_KEY: _released_count(description), **features}

    def apply(self, task: Task, learned: StateDict) -> Task:
        task = self.with_classes(task, learned[_KEY])
        if self.features is None:
            return task
        return self.features.apply(task, {name: value for name, value in learned.items() if name != _KEY})


def _count_share(size: int, noise_std: float) -> float:
    return float(np.clip((noise_std / (_NOISE_FRACTION * size)) ** 2, _MIN_SHARE, _MAX_SHARE))


def _released_count(description: Mapping[str, JsonValue]) -> int:
    names = description.get("class_names")
    if not isinstance(names, list) or not 2 <= len(names) <= MAX_CLASSES:
        raise SettingError("The earlier release names no classes. Give their number with --classes.")
    return len(names)
