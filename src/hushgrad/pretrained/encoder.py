"""A pretrained encoder of text or images, which turns each record into one embedding of norm 1.

A record's embedding depends on that record alone. Its padding follows from its own length, it is computed in float32
in a batch of a fixed shape, and a network that lets the records of a batch affect each other is refused.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from hushgrad import checks
from hushgrad.aliases import JsonObject
from hushgrad.errors import ModelError, SettingError, first_line
from hushgrad.pretrained.base import ADAPTATIONS, BaseModel
from hushgrad.pretrained.images import Images, blank_pixel_values
from hushgrad.pretrained.language_model import context_length
from hushgrad.pretrained.texts import PADDING, Texts
from hushgrad.tables.table import Content
from hushgrad.tasks.models import MODELS
from hushgrad.tasks.release_files import StoredRelease

DEFAULT_MODELS = {"text": "sentence-transformers/all-MiniLM-L6-v2", "image": "facebook/dinov2-small"}
DEFAULT_MAX_LENGTH = 256

_MIN_LENGTH = 4
# The size of a batch on a CPU. The last batch of each shape is filled up, so a larger one would waste more.
_BATCH_TOKENS = 512
_BATCH_PIXEL_VALUES = 4 * 3 * 224**2
_GPU_BATCH_FACTOR = 16
_ROWS_AT_ONCE = 64
# Records that are made up, to try a network on.
_PROBES = 4
_PROBE_TOKENS = 32
_PROBE_CELLS = 8
_ROUNDING = 1e-5


class Output(NamedTuple):
    """An encoder's embeddings: their width, and whether each is the "mean" over all positions or the "first"."""

    width: int
    pooling: str


@dataclass(frozen=True)
class PretrainedEncoder:
    """A base model, and how it reads one column. All of it is public.

    Attributes:
        base: The model's files.
        kind: "text" or "image".
        column: The column's name.
        adapt: Which weights are trained: "head", "lora" or "full".
        max_length: The most tokens of a text that are read. None for images.
    """

    base: BaseModel
    kind: str
    column: str
    adapt: str
    max_length: int | None

    @classmethod
    def from_release(cls, stored: StoredRelease) -> Self:
        """Return the encoder that a release was trained on. A base model whose weights have changed is refused."""
        with stored.blaming_description():
            content = stored.described["content"]
            kind = checks.choice("kind", content["kind"], DEFAULT_MODELS)
            adapt = checks.choice("adapt", content["adapt"], ADAPTATIONS)
            column = str(content["column"])
            max_length = checks.count("max_length", content["max_length"]) if kind == "text" else None
            identity = {key: stored.described["base_model"][key] for key in ("name", "revision", "sha256")}
        base = BaseModel.from_description(identity)
        return cls(base, kind, column, adapt, None if max_length is None else _length_limit(base, max_length))

    def describe(self) -> JsonObject:
        """Return the entries of `model.json` that `from_release` reads."""
        content = {"kind": self.kind, "column": self.column, "adapt": self.adapt, "max_length": self.max_length}
        return {"base_model": self.base.describe(), "content": {**content, **self.output._asdict()}}

    def reader(self, folder: Path) -> Content:
        """Return an empty column, for a table to fill. Paths of images are relative to `folder`."""
        if self.max_length is None:
            return Images(self.column, folder, self.processor)
        return Texts(self.column, self.processor, self.max_length)

    def load(self) -> nn.Module:
        """Return a new copy of the network as it was pretrained, without a task's head."""
        # Layers that the files lack, and that no embedding passes through, are drawn at random.
        with _fixed_seed():
            return self.base.load(transformers.AutoModel)

    @cached_property
    def output(self) -> Output:
        """What the network's embeddings are, found by running it on made-up records. One that fails is refused."""
        network = self.load()
        # A vision transformer is trained to gather an image in its class token.
        has_class_token = any(name.endswith("cls_token") for name, _ in network.named_parameters())
        pooling = "first" if has_class_token else "mean"
        if self.max_length is None:
            blank = blank_pixel_values(self.processor)
        else:
            # The highest id shows whether the tokenizer belongs to the network.
            blank = torch.full((self.max_length,), len(self.processor) - 1)
        try:
            with torch.no_grad(), _fixed_seed():
                width = embed(network, blank[None], pooling).shape[1]
                record = self._random_record()
                batches = [torch.stack([record, self._random_record()]) for _ in range(2)]
                first, second = (embed(network, batch, pooling) for batch in batches)
        except Exception as error:
            raise ModelError(
                f"{self.base.name!r} does not turn one {self.kind} into an embedding: "
                f"{first_line(error).rstrip('.'):.200}. Choose an encoder, such as {DEFAULT_MODELS[self.kind]}."
            ) from error
        if not (first[0] - second[0]).norm() <= _ROUNDING:
            raise ModelError(
                f"The embedding that {self.base.name!r} gives a record is random, is not finite, or changes with the "
                f"other records in its batch. Choose another model, such as {DEFAULT_MODELS[self.kind]}."
            )
        return Output(width, pooling)

    @cached_property
    def jacobian_norm(self) -> float:
        """How far an embedding moves if each trained weight gets noise of size 1, to first order.

        It differs a hundredfold between models and adaptations. It is measured on random records, so it is public.
        """
        squares = 0.0
        with _fixed_seed(), torch.enable_grad():
            network = self.base.adapt(self.load(), self.adapt)
            trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
            for _ in range(_PROBES):
                embedding = embed(network, self._random_record()[None], self.output.pooling)
                gradients = torch.autograd.grad(embedding, trained, torch.randn_like(embedding), materialize_grads=True)
                squares += sum(gradient.square().sum().item() for gradient in gradients)
        if not 0 < squares < math.inf:
            raise ModelError(f"The embeddings of {self.base.name!r} have no usable gradient. Give --adapt head.")
        # Rounded, so that other machines find the same.
        return float(f"{math.sqrt(squares / _PROBES):.2g}")

    def _random_record(self) -> Tensor:
        if self.max_length is not None:
            return torch.randint(len(self.processor), (min(_PROBE_TOKENS, self.max_length),))
        channels, *size = blank_pixel_values(self.processor).shape
        return F.interpolate(torch.randn(1, channels, _PROBE_CELLS, _PROBE_CELLS), size, mode="bilinear")[0]

    @cached_property
    def processor(self) -> "transformers.PreTrainedTokenizerBase | transformers.BaseImageProcessor":
        """The base model's tokenizer or image processor."""
        return self.base.tokenizer() if self.kind == "text" else self.base.image_processor()


def find_encoder(
    kind: str, column: str, model: "str | PretrainedEncoder | None", adapt: str | None, max_length: int | None
) -> PretrainedEncoder:
    """Return the encoder that the options ask for, with defaults for those that are None, or refuse one that fails."""
    if isinstance(model, PretrainedEncoder):
        return model
    adapt = checks.choice("adapt", adapt or "head", ADAPTATIONS)
    if model in MODELS:
        raise SettingError(
            f"With --{kind}, --model names a pretrained model or its folder, such as {DEFAULT_MODELS[kind]}. "
            "Leave it out for that one."
        )
    if kind == "image" and max_length is not None:
        raise SettingError("--max-length is for text. An image is resized as its model asks.")
    base = BaseModel.find(str(model or DEFAULT_MODELS[kind]))
    encoder = PretrainedEncoder(base, kind, column, adapt, _length_limit(base, max_length) if kind == "text" else None)
    # Describing it runs it, and a fault should show before the table is read, which may take long.
    encoder.describe()
    return encoder


def embed(network: nn.Module, records: Tensor, pooling: str) -> Tensor:
    """Return the embeddings of a batch of token ids or of pixel values, each of norm 1."""
    if not records.is_floating_point():
        mask = records != PADDING
        # What stands at a masked position does not matter.
        states = network(input_ids=records.clamp(min=0), attention_mask=mask.long()).last_hidden_state
        return F.normalize((states * mask[..., None]).sum(1))
    states = network(pixel_values=records).last_hidden_state
    if states.ndim == 4:
        return F.normalize(states.mean((2, 3)))
    return F.normalize(states[:, 0] if pooling == "first" else states.mean(1))


@torch.no_grad()
def embed_all(network: nn.Module, records: Iterable[Tensor], count: int, output: Output) -> Tensor:
    """Return the embeddings of `count` records on the CPU, each computed in a batch of a fixed shape."""
    device = next(network.parameters()).device
    embeddings = torch.empty(count, output.width)
    waiting: dict[torch.Size, dict[int, Tensor]] = defaultdict(dict)

    def compute(members: dict[int, Tensor]) -> None:
        batch = list(members.values())
        # Kernels are chosen by a batch's shape, and each rounds in its own way.
        filler = [torch.zeros_like(batch[0])] * (_batch_size(batch[0], device) - len(batch))
        found = embed(network, torch.stack(batch + filler).to(device), output.pooling)
        embeddings[list(members)] = found[: len(batch)].float().cpu()

    for row, record in enumerate(records):
        waiting[record.shape][row] = record
        if len(waiting[record.shape]) == _batch_size(record, device):
            compute(waiting.pop(record.shape))
    for members in waiting.values():
        compute(members)
    return embeddings


def records_in(content: Content, rows: Sequence[int]) -> Iterator[Tensor]:
    """Yield the records in `rows`, holding only a few at a time."""
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        yield from content.read(rows[start : start + _ROWS_AT_ONCE])


@contextmanager
def _fixed_seed() -> Iterator[None]:
    """Draw the same numbers every time, and leave the caller's generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def _batch_size(record: Tensor, device: torch.device) -> int:
    values = _BATCH_PIXEL_VALUES if record.is_floating_point() else _BATCH_TOKENS
    return max(values * (1 if device.type == "cpu" else _GPU_BATCH_FACTOR) // record.numel(), 1)


def _length_limit(base: BaseModel, max_length: int | None) -> int:
    """Return the limit on a text's tokens, or refuse one that the model cannot read."""
    # RoBERTa has two more positions than it can use, which only its tokenizer shows.
    context = int(min(context_length(base.config()), base.tokenizer().model_max_length))
    if max_length is None:
        return min(DEFAULT_MAX_LENGTH, context)
    if checks.count("max_length", max_length, least=_MIN_LENGTH) > context:
        raise SettingError(f"max_length is {max_length:,}, but {base.name!r} reads at most {context:,} tokens.")
    return int(max_length)
