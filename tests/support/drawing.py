"""Reading noise straight from its source."""

import torch


def drawn(source, count):
    """The next `count` values of `source`, in float64."""
    values = torch.full((count,), torch.nan, dtype=torch.float64)

    def keep(start, piece):
        values.numpy()[start : start + len(piece)] = piece

    source.draw(count, torch.device("cpu"), keep)
    return values
