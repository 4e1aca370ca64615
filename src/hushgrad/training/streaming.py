"""Safetensors files that are written one tensor at a time, so that no rank holds a sharded model whole.

They are ordinary checkpoints and releases. Rank zero alone touches the disk, and any number of ranks can load them.
"""

import json
from collections.abc import Callable, Iterator, Mapping

import safetensors.torch
import torch
from torch import Tensor

from hushgrad.aliases import JsonObject

_LENGTH_BYTES = 8


def safetensors_pieces(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, str], whole: Callable[[Tensor], Tensor]
) -> Iterator[bytes]:
    """Yield a safetensors file: its header, and then the values of each tensor, which `whole` fetches."""
    # With the widest types first, every tensor is aligned.
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())
    entries: JsonObject = {"__metadata__": dict(metadata)}
    start = 0
    for name in names:
        tensor = tensors[name]
        stop = start + tensor.numel() * tensor.element_size()
        entry, _ = _stored(torch.empty(0, dtype=tensor.dtype))
        entries[name] = {**entry, "shape": list(tensor.shape), "data_offsets": [start, stop]}
        start = stop
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % _LENGTH_BYTES)
    yield len(header).to_bytes(_LENGTH_BYTES, "little") + header
    for name in names:
        yield _stored(whole(tensors[name]).detach().to_dense().cpu().contiguous())[1]


def _stored(tensor: Tensor) -> tuple[JsonObject, bytes]:
    """Return the header's entry and the bytes that safetensors gives `tensor`."""
    data = safetensors.torch.save({"tensor": tensor})
    start = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
    return json.loads(data[_LENGTH_BYTES:start])["tensor"], data[start:]
