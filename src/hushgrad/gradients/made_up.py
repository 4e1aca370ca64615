"""Made-up examples in the shape of a real one, on which a loss can be tried without showing it private data."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from hushgrad.data.records import Group

_HUGE_FLOAT = 1e6
_LARGE_INTEGER = 127


def ordinary(template: Group) -> Group:
    """Return examples that nearly any loss accepts: floats between 0 and 1, and 1 for every token, label and mask."""
    generator = torch.Generator().manual_seed(0)

    def field(shape: torch.Size, dtype: torch.dtype) -> Tensor:
        return 0.1 + 0.4 * torch.rand(shape, generator=generator) if dtype.is_floating_point else torch.ones(shape)

    return _filled(template, len(template), field)


def varied(template: Group, count: int, seed: int, *, with_zeros: bool) -> Group:
    """Return `count` examples that differ from one another. Integers are 0 or 1, and floats lie between those.

    With zeros, floats are often exactly 0 or 1, as event indicators are. Without, only the widest field has any zero.
    """
    generator = torch.Generator().manual_seed(seed)
    widest = template.columns[widest_field(template)].shape[1:]

    def field(shape: torch.Size, dtype: torch.dtype) -> Tensor:
        values = torch.rand(shape, generator=generator)
        if dtype.is_floating_point:
            return (2.5 * values - 0.5).clamp(0, 1) if with_zeros else 0.1 + 0.8 * values
        return values < 0.6 if with_zeros or shape[1:] == widest else torch.ones(shape)

    return _filled(template, count, field)


def extremes(base: Group, real: Group, device: torch.device) -> Iterator[list[Group]]:
    """Yield copies of `base` with huge, negative and zero values, and on a CPU with longer sequences.

    Each list starts with a copy in which all fields of one type are extreme. The rest have one extreme field each, for
    a loss that rejects the first. An invalid label or index would end the process on an accelerator, so there integers
    stay 0 or 1, and so do floats that could be labels or probabilities, to judge by the `real` example.
    """
    fields = {index: column for index, column in enumerate(base.columns) if isinstance(column, Tensor)}
    floats = {index: column for index, column in fields.items() if column.is_floating_point()}
    integers = {index: column for index, column in fields.items() if index not in floats}
    unbounded = {index for index in floats if device.type == "cpu" or _is_unbounded(real.columns[index][real.rows])}
    changes: list[dict[int, object]] = [
        {i: _huge(column, 1) if i in unbounded else torch.ones_like(column) for i, column in floats.items()},
        {i: _huge(column, -0.1) if i in unbounded else torch.zeros_like(column) for i, column in floats.items()},
        {i: torch.full_like(column, _LARGE_INTEGER if device.type == "cpu" else 1) for i, column in integers.items()},
        {i: [2 * text for text in column] for i, column in enumerate(base.columns) if _holds_text(column)},
        {i: torch.zeros_like(column) for i, column in fields.items()},
    ]
    for change in filter(None, changes):
        singly = [{index: column} for index, column in change.items()] if len(change) > 1 else []
        yield [with_fields(base, fields) for fields in (change, *singly)]
    sequences = {index: column for index, column in fields.items() if column.ndim > 1}
    if sequences and device.type == "cpu":
        yield [with_fields(base, {i: torch.cat([column, column[:, -1:]], 1) for i, column in sequences.items()})]


def unlike(base: Group) -> Group:
    """Return valid examples that share no value with `base`, so that a cache keyed by any field keeps them apart."""
    fields: dict[int, object] = {}
    for index, column in enumerate(base.columns):
        if isinstance(column, Tensor):
            other = torch.where(column == 1, 0.5, 1.0) if column.is_floating_point() else column == 0
            fields[index] = other.to(column.dtype)
        elif _holds_text(column):
            fields[index] = [f"other {text}" for text in column]
    return with_fields(base, fields)


def with_fields(group: Group, fields: dict[int, object]) -> Group:
    """Return a copy of `group` in which the columns at some indices are replaced."""
    return replace(group, columns=[fields.get(index, column) for index, column in enumerate(group.columns)])


def widest_field(group: Group) -> int:
    """Return the index of the first of the largest tensors, which is nearly always the model's input."""
    sizes = [column.shape[1:].numel() if isinstance(column, Tensor) else -1 for column in group.columns]
    return sizes.index(max(sizes))


def _filled(template: Group, count: int, field: Callable[[torch.Size, torch.dtype], Tensor]) -> Group:
    columns: list[object] = []
    for column in template.columns:
        if isinstance(column, Tensor):
            columns.append(field(torch.Size([count, *column.shape[1:]]), column.dtype).to(column.dtype))
        else:
            value = column[int(template.rows[0])]
            columns.append([f"text {row}" if isinstance(value, str) else value for row in range(count)])
    return Group(template.structure, columns, torch.arange(count), torch.arange(count))


def _huge(column: Tensor, factor: float) -> Tensor:
    size = min(_HUGE_FLOAT, torch.finfo(column.dtype).max / 2)
    return torch.linspace(0.5, 1, column.numel()).view(column.shape).mul_(size * factor).to(column.dtype)


def _is_unbounded(values: Tensor) -> bool:
    return bool((((values < 0) | (values > 1)) & (values != values.round())).any())


def _holds_text(column: object) -> bool:
    return isinstance(column, list) and all(isinstance(value, str) for value in column)
