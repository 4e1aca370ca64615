"""Turning a task's images into whitened features, once, before it is trained."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from hushgrad.aliases import JsonValue, StateDict
from hushgrad.errors import DataError, SettingError
from hushgrad.mechanism.queries import Queries
from hushgrad.tasks.examples import Examples
from hushgrad.tasks.scatter.model import CHUNK, head_inputs
from hushgrad.tasks.scatter.transform import CELLS, channel_count, scattering
from hushgrad.tasks.scatter.whitening import Whitening, learn_whitening
from hushgrad.tasks.task import Task
from hushgrad.training.progress import with_progress

MAX_FEATURES = 2**31
_SHARE = 0.06
# Progress counts these and not images, whose number may be private.
_PARTS = 100


class ScatterPreprocessing:
    """A `Preprocessor` that learns the state of the model's `Whitening`, which is released among the weights."""

    thresholds = False

    def __init__(self, examples: Examples) -> None:
        self._images = examples.train[0]
        self._channels = channel_count(examples.shape[0])
        self._test_images = None if examples.test is None else examples.test[0]
        # The features of those two, by the tensors' ids, from `warm_up` until `apply` uses them up.
        self._features: dict[int, Tensor] = {}
        max_images = MAX_FEATURES // (self._channels * CELLS)
        if len(self._images) + (0 if examples.test is None else len(examples.test[0])) > max_images:
            raise DataError(
                f"The model 'scatter' keeps every image's features in memory, and takes at most {max_images:,} "
                "images of this kind, test images included. Give fewer, or choose --model cnn."
            )

    def share(self, size: int, deviation: float) -> float:
        return _SHARE

    def warm_up(self, device: str | None) -> None:
        for images in (self._images, self._test_images):
            if images is not None and id(images) not in self._features:
                # A coordinator has one placeholder image and no data.
                self._features[id(images)] = _features_of(images, progress=images is self._images and len(images) > 1)

    def learn(self, queries: Queries) -> StateDict:
        self.warm_up(None)
        return dict(learn_whitening(self._features[id(self._images)], queries).state_dict())

    def unlearned(self) -> StateDict:
        return dict(Whitening(self._channels).state_dict())

    def recall(self, description: Mapping[str, JsonValue], weights: Mapping[str, Tensor]) -> StateDict:
        learned = {name: weights.get(f"whitening.{name}", torch.empty(0)) for name in self.unlearned()}
        if any(learned[name].shape != blank.shape for name, blank in self.unlearned().items()):
            raise SettingError("init_from must be a release of the model 'scatter', for images of as many channels.")
        return learned

    def apply(self, task: Task, learned: StateDict) -> Task:
        whitening = Whitening(self._channels)
        whitening.load_state_dict(learned)

        def whitened(images: Tensor, labels: Tensor, *, progress: bool) -> tuple[Tensor, Tensor]:
            # Features are whitened in place, so that only one copy is ever held.
            kept = self._features.pop(id(images), None)
            return _whitened(_features_of(images, progress=progress) if kept is None else kept, whitening), labels

        data = whitened(*task.data, progress=len(task.data[0]) > 1)
        test = None if task.test is None else whitened(*task.test, progress=False)
        self._features.clear()
        return replace(task, model=partial(_with_whitening, task.model, learned), data=data, test=test)


def _features_of(images: Tensor, *, progress: bool) -> Tensor:
    features = torch.empty(len(images), channel_count(images.shape[1]), CELLS, dtype=torch.float16)
    starts = torch.arange(0, len(images), CHUNK).tensor_split(_PARTS)
    for part in with_progress(iter(starts), done=0, total=_PARTS, what="Features") if progress else starts:
        for start in part.tolist():
            features[start : start + CHUNK] = scattering(images[start : start + CHUNK])
    return features


def _whitened(features: Tensor, whitening: Whitening) -> Tensor:
    for chunk in features.split(CHUNK):
        chunk.flatten(1).copy_(head_inputs(whitening, chunk))
    return features.flatten(1)


def _with_whitening(build: Callable[[], nn.Module], learned: StateDict) -> nn.Module:
    model = build()
    model.get_submodule("whitening").load_state_dict(learned)
    return model
