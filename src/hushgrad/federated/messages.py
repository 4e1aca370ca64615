"""What passes between the server and its clients: tensors and a little JSON, as safetensors on a wire."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Self

import safetensors.torch
import torch
from torch import Tensor

from hushgrad.aliases import JsonObject, JsonValue
from hushgrad.errors import DataError
from hushgrad.federated.local import Updates

FORMAT_VERSION = 1
_HEADER = "header"


@dataclass(frozen=True)
class Request:
    """An invitation to a round. It has no say in noise or budget, which a client takes from its own terms.

    Attributes:
        round: The round's index, from 0.
        weights: The trained parameters, by name. Buffers never travel.
        threshold: The present clipping norm, where the terms have an adaptive one for whole updates.
    """

    round: int
    weights: dict[str, Tensor]
    threshold: float | None = None

    def to_bytes(self) -> bytes:
        """Return the request as safetensors, for a wire."""
        weights = {f"weights.{name}": value for name, value in self.weights.items()}
        return _pack("request", weights, round=self.round, threshold=self.threshold)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Read a request from a wire. Nothing is unpickled.

        Args:
            data: What `to_bytes` gave.

        Returns:
            The request.

        Raises:
            DataError: If `data` is no request, or is cut short.
        """
        tensors, values = _unpack("request", data)
        if set(values) != {"round", "threshold"} or type(values["round"]) is not int:
            raise DataError("A request must hold the round's number, a threshold and weights, and nothing else.")
        return cls(weights={name.removeprefix("weights."): value for name, value in tensors.items()}, **values)


@dataclass(frozen=True)
class Reply:
    """The answers of n clients. A client on a machine of its own sends one with n = 1.

    Attributes:
        clients: Their numbers, (n,).
        updates: Global minus local weights, (n, D). For a trusted server in the same process they may stay in the
            low-rank form that ghost clipping uses.
        votes: Noised votes on an adaptive clipping norm, (n,).
        examples: Each client's number of examples, (n,). It holds no noise, and goes to a trusted server only.
        losses: Each client's loss, (n,). It holds no noise, and goes to a trusted server only.
    """

    clients: Tensor
    updates: Tensor | Updates
    votes: Tensor | None = None
    examples: Tensor | None = None
    losses: Tensor | None = None

    def dense(self) -> Tensor:
        """Return the updates as one (n, D) tensor."""
        return self.updates if isinstance(self.updates, Tensor) else self.updates.dense()

    def split(self) -> Iterator[Self]:
        """Yield the same answers, in replies that are small enough to make dense."""
        if isinstance(self.updates, Tensor):
            yield self
            return
        # Positions then number this reply's own rows.
        for part in replace(self.updates, positions=torch.arange(len(self.clients))).split():
            yield replace(
                self, clients=self.clients[part.positions], updates=part, examples=part.examples, losses=part.losses
            )

    def check(self, width: int, *needed: str) -> None:
        """Check the reply's shapes and types.

        Args:
            width: The number of values in each client's update.
            *needed: The names of the optional fields that must be there.

        Raises:
            DataError: If a field is missing, or does not have one row for each client.
        """
        count = self.clients.numel()
        given = [name for name in ("examples", "losses") if getattr(self, name) is not None]
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("clients", *needed, *given), (count,))
        if isinstance(self.updates, Tensor):
            shapes["updates"] = (count, width)
        for name, shape in shapes.items():
            part = getattr(self, name)
            holds_floats = name not in ("clients", "examples")
            if part is None or part.shape != shape or part.is_floating_point() != holds_floats:
                raise DataError(f"A reply's {name} are missing, or are not numbers of the right kind in shape {shape}.")

    def to_bytes(self) -> bytes:
        """Return the reply as safetensors, for a wire."""
        parts = {**vars(self), "updates": self.dense()}
        return _pack("reply", {name: part for name, part in parts.items() if part is not None})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Read a reply from a wire. Nothing is unpickled.

        Args:
            data: What `to_bytes` gave.

        Returns:
            The reply. Its shapes are not checked yet: `check` does that.

        Raises:
            DataError: If `data` is no reply, or is cut short.
        """
        tensors, values = _unpack("reply", data)
        if values or not {"clients", "updates"} <= set(tensors) <= {field.name for field in fields(cls)}:
            raise DataError("A reply must hold clients and their updates, and no field that a reply does not have.")
        return cls(**tensors)


def _pack(kind: str, tensors: dict[str, Tensor], **values: JsonValue) -> bytes:
    header = json.dumps({"kind": kind, "format_version": FORMAT_VERSION, **values}, allow_nan=False).encode()
    plain = {
        name: t.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for name, t in tensors.items()
    }
    return safetensors.torch.save({**plain, _HEADER: torch.tensor(list(header), dtype=torch.uint8)})


def _unpack(kind: str, data: bytes) -> tuple[dict[str, Tensor], JsonObject]:
    try:
        tensors = safetensors.torch.load(data)
        values = json.loads(tensors.pop(_HEADER).numpy().tobytes())
        found = values.pop("kind"), values.pop("format_version")
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(f"The message is not a Hushgrad {kind}, or is cut short.") from error
    if found != (kind, FORMAT_VERSION):
        raise DataError(f"Expected a {kind} of format version {FORMAT_VERSION}, but the message is {found!r:.80}.")
    return tensors, values
