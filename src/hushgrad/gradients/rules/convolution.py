"""Convolutions of any dimension, as products with patches of the input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad.gradients.factors import Dense
from hushgrad.gradients.patches import Kernel, Patches
from hushgrad.gradients.rules.registry import autocast, rule, value_of
from hushgrad.gradients.tape import Decline, Tape

Sizes = int | Sequence[int]

_SHORT_RUN = 16


@dataclass(frozen=True, slots=True)
class _Geometry:
    shape: torch.Size
    stride: Sizes
    padding: Sizes | str
    dilation: Sizes
    groups: int

    def gradients(self, size: int, coarse: Tensor, fine: Tensor) -> Kernel:
        """`coarse` has one position for each placing of the kernel on `fine`."""
        patches = self._patches(fine, coarse.shape[2:]).unflatten(0, (size, -1)).movedim(2, 1)
        left = coarse.movedim(1, -1).reshape(size, -1, self.groups, self.shape[0] // self.groups).transpose(1, 2)
        return Kernel.cheapest(Patches(left, patches), self.shape)

    def _patches(self, images: Tensor, positions: torch.Size) -> Tensor:
        """Return a view of shape (images, groups, *positions, *kernel, channels of a group)."""
        kernel = self.shape[2:]
        stride = self._each(self.stride)
        dilation = self._each(self.dilation)
        if self.padding == "same":
            totals = [d * (k - 1) for d, k in zip(dilation, kernel, strict=True)]
            margins = [(total // 2, total - total // 2) for total in totals]
        else:
            margins = [(p, p) for p in self._each(0 if isinstance(self.padding, str) else self.padding)]
        pixels = images.movedim(1, -1)
        if any(map(any, margins)):
            pixels = F.pad(pixels, [0, 0, *(side for pair in reversed(margins) for side in pair)])
        patches = pixels.contiguous().unflatten(-1, (self.groups, -1)).movedim(-2, 1)
        for axis in reversed(range(len(kernel))):
            # The new axis of taps goes before those already made, and the channels stay last.
            reach = dilation[axis] * (kernel[axis] - 1) + 1
            windows = patches.unfold(2 + axis, reach, stride[axis]).narrow(2 + axis, 0, positions[axis])
            patches = windows[..., :: dilation[axis]].movedim(-1, 2 + len(kernel))
            if len(kernel) == 2 and axis == 1 and kernel[1] * self.shape[1] < _SHORT_RUN and not self._is_depthwise:
                # Copying is slow in short runs. With each column of windows laid end to end, a patch is one run.
                patches = patches.transpose(2, 3).contiguous().transpose(2, 3)
        return patches

    @property
    def _is_depthwise(self) -> bool:
        return self.shape[1] == 1 and self.shape[0] == self.groups > 1

    def _each(self, sizes: Sizes) -> list[int]:
        listed = [sizes] if isinstance(sizes, int) else list(sizes)
        return listed * (len(self.shape) - 2) if len(listed) == 1 else listed


def _convolve(
    tape: Tape,
    kernel: Callable[..., Tensor],
    operands: tuple[Tensor, Tensor, Tensor | None],
    geometry: _Geometry,
    *,
    transposed: bool,
) -> Tensor:
    inputs = tape.physical(operands[0])
    weight = tape.weight(operands[1])
    bias = tape.optional_weight(operands[2])
    if inputs.ndim - len(geometry.shape) not in (0, 1) or not inputs.numel():
        raise Decline
    leading = inputs.shape[: 1 - len(geometry.shape)]
    images = autocast(inputs).flatten(0, len(leading) - 1)
    if images.ndim == 4 and images.is_cpu and not tape.cautious:
        images = images.to(memory_format=torch.channels_last)
        tape.changed_layout = True
    output = kernel(images, weight.value, value_of(bias))
    size = tape.size

    def of_weight(gradient: Tensor, images: Tensor) -> Kernel:
        if transposed:
            return geometry.gradients(size, images, gradient)
        return geometry.gradients(size, gradient, images)

    tape.record(output, weight, of_weight, images)
    tape.record(output, bias, lambda g: Dense(g.movedim(1, -1).reshape(size, -1, g.shape[1]).sum(1)))
    return tape.batched(output.unflatten(0, leading))


def _convolution(
    operation: Callable[..., Tensor],
    tape: Tape,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    kernel = partial(operation, stride=stride, padding=padding, dilation=dilation, groups=groups)
    geometry = _Geometry(weight.shape, stride, padding, dilation, groups)
    return _convolve(tape, kernel, (input, weight, bias), geometry, transposed=False)


def _transposed_convolution(
    operation: Callable[..., Tensor],
    tape: Tape,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    kernel = partial(
        operation,
        stride=stride,
        padding=padding,
        output_padding=output_padding,
        groups=groups,
        dilation=dilation,
    )
    geometry = _Geometry(weight.shape, stride, padding, dilation, groups)
    return _convolve(tape, kernel, (input, weight, bias), geometry, transposed=True)


for _plain in (F.conv1d, F.conv2d, F.conv3d):
    rule(_plain)(partial(_convolution, _plain))
for _transposed in (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d):
    rule(_transposed)(partial(_transposed_convolution, _transposed))
