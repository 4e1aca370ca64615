"""The model of a classifier or a regression on text or images: an encoder, a whitening and a linear head."""

import copy
import math
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hushgrad.feasibility import RATE_FACTOR
from hushgrad.mechanism.queries import Queries
from hushgrad.pretrained.encoder import PretrainedEncoder, embed
from hushgrad.tables.encoder import Encoder
from hushgrad.tables.models import Features, through_link
from hushgrad.tables.schema import Schema
from hushgrad.tasks.recipes import Recipe
from hushgrad.tasks.whitening import learn_directions, learn_mean

_recipe = partial(Recipe, batch_size=2048, batch_share=1 / 8, most_steps=1000, momentum=0.9, schedule="linear")
# With fewer epochs, the head loses more than the encoder gains.
_FINE_TUNING = _recipe(epochs=20, learning_rate=1.5, drift=0.4)
RECIPES = {"head": _recipe(epochs=50, learning_rate=6.0, drift=0.3), "lora": _FINE_TUNING, "full": _FINE_TUNING}
# The encoder's learning rate over the head's, in multiples of `encoder_scale`. Three times this was worse than zero.
ENCODER_RATE = 0.6
_MIN_SPREAD = 0.1

_DIRECTIONS = 64
_POWER = 0.25
_MEAN_PART = 0.3
# The norm of a whitened embedding. At a clipping norm of 1, an example is clipped once its probabilities are off by
# about a quarter.
_LENGTH = 3.0
_CHUNK_ROWS = 4096


class Whitening(nn.Module):
    """Centres embeddings, weakens their strongest directions, and scales each to the norm `length`."""

    mean: Tensor
    directions: Tensor
    length: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("directions", torch.zeros(width, min(_DIRECTIONS, width)))
        self.register_buffer("length", torch.tensor(_LENGTH))

    def forward(self, embeddings: Tensor) -> Tensor:
        """Return the whitened `embeddings`, computed in their own precision."""
        centred = embeddings - self.mean
        directions = self.directions.to(centred.dtype)
        return self.length * F.normalize(centred - centred @ directions @ directions.T)

    def learn(self, embeddings: Tensor, queries: Queries, share: float) -> None:
        """Set the mean and the directions from two noised queries, which together take `share` of the budget."""
        self.mean.copy_(learn_mean(embeddings, queries, _MEAN_PART * share))
        centred = (F.normalize(chunk.double() - self.mean) for chunk in embeddings.split(_CHUNK_ROWS))
        rest = (1 - _MEAN_PART) * share
        self.directions.copy_(learn_directions(centred, queries, rest, count=_DIRECTIONS, power=_POWER))


class Classifier(nn.Module):
    """A linear head on a record's whitened embedding, and on the features of its other columns.

    It takes rows that `head_inputs` made. If its encoder is trained, it holds that too, and also takes pairs of a
    record and its columns' codes. It starts out predicting the usual outcome.

    Args:
        encoder: The pretrained encoder, and which of its weights are trained.
        schema: The target, and the other columns.
        gradient_scale: What the encoder's gradients are multiplied by, before they are clipped with the head's.
    """

    def __init__(self, encoder: PretrainedEncoder, schema: Schema, gradient_scale: float = 1.0) -> None:
        super().__init__()
        assert schema.target is not None
        self.width, self.pooling = encoder.output
        self.gradient_scale = gradient_scale
        self._target = schema.target
        self.whitening = Whitening(self.width)
        self.features = Features(Encoder(schema.columns)) if schema.columns else None
        width = self.width + sum(column.width for column in schema.columns)
        self.head = nn.Linear(width, len(schema.target.classes) or 1)
        with torch.no_grad():
            self.head.weight.zero_()
            self.head.bias.copy_(torch.tensor(schema.target.shares or 1.0).log())
        self._network_name: str | None = None
        if encoder.adapt != "head":
            network = encoder.load()
            # Under this name, transformers finds the encoder's weights among the others in a release.
            self._network_name = str(network.base_model_prefix or "model")
            self.add_module(self._network_name, encoder.base.adapt(network, encoder.adapt))

    @property
    def hugging_face_part(self) -> nn.Module | None:
        """The encoder, if it is trained. A release is laid out so that transformers or PEFT loads this part."""
        return None if self._network_name is None else self.get_submodule(self._network_name)

    def forward(self, inputs: Tensor | tuple[Tensor, Tensor]) -> Tensor:
        """Return each class's logit, or a regression's standardised value, of shape (rows, outputs)."""
        if isinstance(inputs, Tensor):
            whitened = inputs[:, : self.width]
            codes = inputs[:, self.width :]
        else:
            assert self.hugging_face_part is not None
            records, codes = inputs
            embeddings = embed(self.hugging_face_part, records, self.pooling)
            # The value stays, and only the gradient is scaled.
            fixed = embeddings.detach()
            whitened = self.whitening(fixed + self.gradient_scale * (embeddings - fixed))
        scores = self.head(whitened if self.features is None else torch.cat([whitened, self.features(codes)], 1))
        return through_link(scores, self._target)

    def train(self, mode: bool = True) -> "Classifier":
        """Stay in eval mode, in which a pretrained BatchNorm keeps its statistics and learns nothing from a record."""
        return super().train(False)


@torch.no_grad()
def head_inputs(whitening: Whitening, embeddings: Tensor, codes: Tensor) -> Tensor:
    """Return what a `Classifier` takes in place of records: each whitened embedding, and then its row's `codes`."""
    rows = torch.empty(len(embeddings), embeddings.shape[1] + codes.shape[1])
    rows[:, embeddings.shape[1] :] = codes
    # Not every accelerator has float64.
    whitening = copy.deepcopy(whitening).cpu()
    for chunk, result in zip(embeddings.split(_CHUNK_ROWS), rows.split(_CHUNK_ROWS), strict=True):
        # In float64, so that the size of a chunk does not show in how its rows are rounded.
        result[:, : chunk.shape[1]] = whitening(chunk.cpu().double())
    return rows


def encoder_scale(encoder: PretrainedEncoder, whitening: Whitening) -> float:
    """Return the factor on an encoder's gradients and learning rate that puts its weights on a par with the head's.

    Unscaled, its gradients would take nearly all of the clipping norm, and noise would wreck what it has learned.
    """
    if encoder.adapt == "head":
        return 1.0
    # Centred embeddings are shorter, and scaling them up again magnifies every change.
    spread = math.sqrt(max(1 - whitening.mean.square().sum().item(), _MIN_SPREAD**2))
    return spread / encoder.jacobian_norm


def sgd(scale: float, parameters: Iterator[nn.Parameter]) -> torch.optim.SGD:
    """Return the optimizer of a `Classifier`, whose first two parameters are its head's, for an `encoder_scale`."""
    weight, bias, *others = parameters
    groups: list[dict[str, object]] = [{"params": [weight, bias]}]
    if trained := [parameter for parameter in others if parameter.requires_grad]:
        groups.append({"params": trained, RATE_FACTOR: ENCODER_RATE * scale})
    return torch.optim.SGD(groups)
