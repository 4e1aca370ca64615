"""Fixed features of an image, after the scattering transform of Bruna and Mallat.

Releases hold no filters, so a change here changes what every released model predicts. It needs a new model name.
"""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

SIDE = 28
GRID = 7
CELLS = GRID**2

_GREY_CHANNELS = 89
_COLOUR_CHANNELS = 9
# Width in pixels, frequency in radians a pixel, and radius of the support.
_FINE = (0.8, 3 * math.pi / 4, 2)
_MIDDLE = (0.8, math.pi / 2, 2)
_COARSE = (1.6, 3 * math.pi / 8, 5)
# Without these floors, roots and normalisation would scale up a flat region until it looked like texture.
_ROUND_OFF = 1e-5
_MIN_ENERGY = 1e-4
_MIN_SIZE = 0.02
# Most of the features' length is common to all images. This much of it goes without a look at any data.
_COMMON_TO_CHANNELS = 0.7
_COMMON_TO_CELLS = 0.6


def channel_count(planes: int) -> int:
    """Return the number of feature channels for an image with so many colour planes."""
    return _GREY_CHANNELS + _COLOUR_CHANNELS * (planes - 1)


def scattering(images: Tensor) -> Tensor:
    """Return the features (B, channels, cells) of images (B, planes, height, width).

    An image's features have norm 1, and depend on that image alone.
    """
    if images.shape[2:] != (SIDE, SIDE):
        images = F.interpolate(images, (SIDE, SIDE), mode="bilinear", antialias=True)
    grey = images.mean(1, keepdim=True)
    fine = _filtered(grey, _FINE, 8)
    edges = _modulus(fine).sqrt_()
    families = [
        _pooled(torch.cat([fine, -fine], 1).relu_()),
        _pooled(_modulus(_filtered(grey, _COARSE, 8, stride=2))),
        _pooled(_modulus(_filtered(F.avg_pool2d(edges, 2), _MIDDLE, 4))),
        _pooled(_modulus(_filtered(edges[:, ::2], _FINE, 4))),
    ]
    colours = images[:, 1:] - grey
    if colours.shape[1]:
        families.append(_pooled(_modulus(_filtered(colours, _COARSE, 8, stride=2))))
    features = torch.cat([_pooled(grey), 2 * _pooled(colours), *map(_levelled, families)], 1)
    return unit_length(features - _COMMON_TO_CELLS * features.mean(2, keepdim=True))


def unit_length(rows: Tensor) -> Tensor:
    """Return `rows` with each scaled to an L2 norm of 1."""
    return F.normalize(rows.flatten(1)).view_as(rows)


def _filtered(maps: Tensor, scale: tuple[float, float, int], angles: int, stride: int = 1) -> Tensor:
    """Each map under each wavelet, as (B, maps x angles x 2, height, width): the real part, then the imaginary."""
    padded = F.pad(maps, (scale[2],) * 4, mode="replicate")
    wavelets = _morlets(*scale, angles).to(maps).repeat(maps.shape[1], 1, 1, 1)
    return F.softshrink(F.conv2d(padded, wavelets, stride=stride, groups=maps.shape[1]), _ROUND_OFF)


@cache
def _morlets(width: float, frequency: float, radius: int, angles: int) -> Tensor:
    """Waves under a Gaussian that is twice as long as it is wide, each with a sum of zero."""
    x = torch.arange(-radius, radius + 1, dtype=torch.float64)
    y = x[:, None]
    angle = torch.arange(angles, dtype=torch.float64)[:, None, None] * math.pi / angles
    across = x * angle.cos() + y * angle.sin()
    along = y * angle.cos() - x * angle.sin()
    envelope = torch.exp(-(across**2 + along**2 / 4) / (2 * width**2))
    envelope = envelope / envelope.sum((1, 2), keepdim=True)
    wave = torch.exp(1j * frequency * across)
    wavelets = envelope * (wave - (envelope * wave).sum((1, 2), keepdim=True))
    return torch.stack([wavelets.real, wavelets.imag], 1).flatten(0, 1).unsqueeze(1)


def _modulus(responses: Tensor) -> Tensor:
    real = responses[:, 0::2]
    imaginary = responses[:, 1::2]
    return torch.addcmul(real.square(), imaginary, imaginary).sqrt_()


def _pooled(maps: Tensor) -> Tensor:
    return maps.flatten(2) @ _windows(maps.shape[-1]).to(maps)


@cache
def _windows(side: int) -> Tensor:
    """(pixels, cells): a Gaussian on each cell of the grid, with a standard deviation of half a cell and a sum of 1."""
    pixels = (torch.arange(side, dtype=torch.float64) + 0.5) * GRID / side
    weights = torch.softmax(-2 * (pixels[:, None] - torch.arange(GRID) - 0.5) ** 2, 0)
    # Denormal weights would slow the product many times over.
    return F.threshold(torch.kron(weights, weights), 1e-12, 0)


def _levelled(energies: Tensor) -> Tensor:
    """Roots, with faint cells raised towards strong ones, and the family scaled to a root mean square near 1."""
    by_cell = energies.mean(1, keepdim=True)
    roots = (energies / (by_cell + 0.1 * by_cell.mean(2, keepdim=True) + _MIN_ENERGY).sqrt()).sqrt_()
    roots = roots / (roots.square().mean((1, 2), keepdim=True).sqrt() + _MIN_SIZE)
    return roots - _COMMON_TO_CHANNELS * roots.mean(1, keepdim=True)
