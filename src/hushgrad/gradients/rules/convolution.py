"""Convolutions of any dimension, as products with patches of the input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight, conv3d_weight

from hushgrad.gradients.factors import Dense
from hushgrad.gradients.patches import Kernel, Patches
from hushgrad.gradients.products import prefers_onednn
from hushgrad.gradients.rules.registry import autocast, rule, value_of
from hushgrad.gradients.tape import Decline, Tape

Sizes = int | Sequence[int]

_SHORT_RUN = 16
# oneDNN has a fast kernel for a depthwise convolution's weight gradient up to this width.
_MAX_FAST_DEPTHWISE_WIDTH = 3
_SIDE_BY_SIDE_ELEMENTS = 1 << 19
_MAX_DEPTHWISE_IMAGES = 8
# Where oneDNN is preferred, it also builds an ordinary layer's gradients twice as fast, for such images and channels.
_MAX_DENSE_IMAGES = 4
_MIN_DENSE_POSITIONS = 1024
_DENSE_CHANNELS = range(16, 129, 16)
# By the number of axes. A signal is treated as an image of one row.
_CONVOLUTIONS: dict[int, Callable[..., Tensor]] = {2: F.conv2d, 3: F.conv3d}
_TRANSPOSED_CONVOLUTIONS: dict[int, Callable[..., Tensor]] = {2: F.conv_transpose2d, 3: F.conv_transpose3d}
_WEIGHT_GRADIENTS: dict[int, Callable[..., Tensor]] = {2: conv2d_weight, 3: conv3d_weight}


@dataclass(frozen=True, slots=True)
class _Geometry:
    """A convolution's settings, with an entry for each of its two or three axes.

    Attributes:
        shape: the weight's shape.
        kernel: its size along each axis.
    """

    shape: torch.Size
    kernel: list[int]
    stride: list[int]
    padding: list[int] | str
    dilation: list[int]
    groups: int

    @classmethod
    def of(cls, weight: Tensor, stride: Sizes, padding: Sizes | str, dilation: Sizes, groups: int) -> "_Geometry":
        """Return the geometry of a convolution with these arguments."""
        each = partial(_for_each_axis, weight)
        margins = padding if isinstance(padding, str) else each(padding, 0)
        return cls(weight.shape, each(weight.shape[2:], 1), each(stride, 1), margins, each(dilation, 1), groups)

    def gradients(self, size: int, coarse: Tensor, fine: Tensor) -> Kernel:
        """`coarse` has one position for each placing of the kernel on `fine`."""
        is_depthwise = self.shape[1] == 1 and self.groups > 1
        if is_depthwise or self._patches_cost_more(coarse):
            by_image = self._by_image(coarse, fine, _MAX_DEPTHWISE_IMAGES if is_depthwise else _MAX_DENSE_IMAGES)
            return Kernel(Dense(by_image.reshape(size, -1, self.shape.numel()).sum(1)), self.shape)
        patches = self._patches(fine, coarse.shape[2:]).unflatten(0, (size, -1)).movedim(2, 1)
        left = coarse.movedim(1, -1).reshape(size, -1, self.groups, self.shape[0] // self.groups).transpose(1, 2)
        return Kernel.cheapest(Patches(left, patches), self.shape)

    def _patches_cost_more(self, coarse: Tensor) -> bool:
        """Return whether copying the patches out is slower than a grouped convolution, which needs none."""
        positions = coarse.shape[2:].numel()
        return (
            positions >= _MIN_DENSE_POSITIONS
            and prefers_onednn(coarse, positions * self.shape.numel())
            and self.groups == 1
            and self.stride == [1, 1]
            and min(self.kernel) > 1
            and all(channels in _DENSE_CHANNELS for channels in self.shape[:2])
        )

    def _by_image(self, coarse: Tensor, fine: Tensor, max_images: int) -> Tensor:
        """Return each image's gradient, with the input channels last. A CPU takes at most `max_images` at once.

        The number of channels decides how a kernel's threads split its sums, which shows where terms nearly cancel. So
        on a CPU every call gets as many images, however many the microbatch has. Elsewhere that has one size already.
        """
        count = len(fine)
        step = max(1, min(max_images, _SIDE_BY_SIDE_ELEMENTS // fine[0].numel())) if fine.is_cpu else count
        parts = zip(coarse.split(step), fine.split(step), strict=True)
        built = (self._side_by_side(*(_filled_up(images, step) for images in part)) for part in parts)
        return torch.cat([kernels.movedim(1, -1).reshape(step, -1) for kernels in built])[:count]

    def _side_by_side(self, coarse: Tensor, fine: Tensor) -> Tensor:
        """Return the images' gradients, as that of one grouped convolution over all their channels."""
        axes = len(self.kernel)
        groups = len(fine) * self.groups
        covered = self._covered(coarse.shape[2:])
        padded = self._padded(fine.movedim((0, 1), (-2, -1)), covered, trailing=2)
        pixels = _as_one_image(padded[tuple(map(slice, covered))])
        if self.shape[1] == 1 and self.kernel[-1] > _MAX_FAST_DEPTHWISE_WIDTH and fine.is_cpu:
            # The gradient is also a convolution, whose kernel is the output's gradient.
            kernels = coarse.reshape(-1, 1, *coarse.shape[2:])
            found = _CONVOLUTIONS[axes](pixels, kernels, stride=self.dilation, dilation=self.stride, groups=groups)
            return found.transpose(0, 1)
        gradient = _as_one_image(coarse.movedim((0, 1), (-2, -1)))
        shape = gradient.shape[1], self.shape[1], *self.kernel
        return _WEIGHT_GRADIENTS[axes](pixels, shape, gradient, self.stride, 0, self.dilation, groups)

    def _patches(self, images: Tensor, positions: torch.Size) -> Tensor:
        """Return a view of shape (images, groups, *positions, *kernel, channels of a group)."""
        kernel = self.kernel
        pixels = self._padded(images.movedim(1, -1), self._covered(positions), trailing=1)
        patches = pixels.contiguous().unflatten(-1, (self.groups, -1)).movedim(-2, 1)
        for axis in reversed(range(len(kernel))):
            # The new axis of taps goes before those already made, and the channels stay last.
            windows = patches.unfold(2 + axis, self._reach(axis), self.stride[axis]).narrow(
                2 + axis, 0, positions[axis]
            )
            patches = windows[..., :: self.dilation[axis]].movedim(-1, 2 + len(kernel))
            if len(kernel) == 2 and axis == 1 and kernel[1] * self.shape[1] < _SHORT_RUN:
                # Copying is slow in short runs. With each column of windows laid end to end, a patch is one run.
                patches = patches.transpose(2, 3).contiguous().transpose(2, 3)
        return patches

    def _padded(self, pixels: Tensor, covered: list[int], *, trailing: int) -> Tensor:
        """Return `pixels` padded to at least the sizes `covered`. So many `trailing` dimensions follow the axes."""
        margins = [0, 0] * trailing
        for axis in reversed(range(len(self.kernel))):
            if isinstance(self.padding, str):
                before = (self._reach(axis) - 1) // 2 if self.padding == "same" else 0
            else:
                before = self.padding[axis]
            length = pixels.shape[axis - len(self.kernel) - trailing]
            margins += [before, max(0, covered[axis] - before - length)]
        return F.pad(pixels, margins) if any(margins) else pixels

    def _covered(self, positions: torch.Size) -> list[int]:
        """Return how much of each padded axis the kernel passes over."""
        return [(count - 1) * self.stride[axis] + self._reach(axis) for axis, count in enumerate(positions)]

    def _reach(self, axis: int) -> int:
        return self.dilation[axis] * (self.kernel[axis] - 1) + 1


def _for_each_axis(weight: Tensor, sizes: Sizes, for_the_row: int) -> list[int]:
    """Return a setting for each axis of a convolution with `weight`. A signal's single row gets `for_the_row`."""
    listed = [sizes] if isinstance(sizes, int) else list(sizes)
    listed = listed * (weight.ndim - 2) if len(listed) == 1 else listed
    return [for_the_row, *listed] if weight.ndim == 3 else listed


def _filled_up(images: Tensor, count: int) -> Tensor:
    """Return `images`, followed by as many of zeros as make `count`."""
    return images if len(images) == count else F.pad(images, [0, 0] * (images.ndim - 1) + [0, count - len(images)])


def _as_one_image(pixels: Tensor) -> Tensor:
    """Return (*axes, images, channels) as a batch of one image with all those channels, which lie last in memory."""
    return pixels.contiguous().flatten(-2)[None].movedim(-1, 1)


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
    is_signal = images.ndim == 3
    if is_signal:
        images = images.unsqueeze(2)
    if images.ndim == 4 and images.is_cpu and not tape.cautious:
        images = images.to(memory_format=torch.channels_last)
        tape.changed_layout = True
    output = kernel(
        images,
        weight.value.unsqueeze(2) if is_signal else weight.value,
        value_of(bias),
        stride=geometry.stride,
        padding=geometry.padding,
        dilation=geometry.dilation,
        groups=geometry.groups,
    )
    size = tape.size

    def of_weight(gradient: Tensor, images: Tensor) -> Kernel:
        if transposed:
            return geometry.gradients(size, images, gradient)
        return geometry.gradients(size, gradient, images)

    tape.record(output, weight, of_weight, images)
    tape.record(output, bias, lambda g: Dense(g.movedim(1, -1).reshape(size, -1, g.shape[1]).sum(1)))
    return tape.batched((output.squeeze(2) if is_signal else output).unflatten(0, leading))


def _convolution(
    operation: Callable[..., Tensor],
    axes: int,
    tape: Tape,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    if weight.ndim != 2 + axes:
        raise Decline
    geometry = _Geometry.of(weight, stride, padding, dilation, groups)
    return _convolve(tape, operation, (input, weight, bias), geometry, transposed=False)


def _transposed_convolution(
    operation: Callable[..., Tensor],
    axes: int,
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
    if weight.ndim != 2 + axes:
        raise Decline
    geometry = _Geometry.of(weight, stride, padding, dilation, groups)
    output_padding = _for_each_axis(weight, output_padding, 0)
    kernel = partial(operation, output_padding=output_padding)
    return _convolve(tape, kernel, (input, weight, bias), geometry, transposed=True)


def _global_average(axes: int, tape: Tape, input: Tensor, output_size: Sizes) -> Tensor:
    """Average over all the positions. PyTorch's pooling would send back a gradient whose channels are not last."""
    is_global = output_size in (1, (1,) * axes, [1] * axes)
    if not is_global or not tape.changed_layout or input.ndim != 2 + axes or not input.numel():
        raise Decline
    means = tape.physical(input).movedim(2, -1).flatten(2, -2).mean(2)
    return tape.batched(means.view(*means.shape, *[1] * axes))


for _axes, _pooling in enumerate((F.adaptive_avg_pool1d, F.adaptive_avg_pool2d), 1):
    rule(_pooling)(partial(_global_average, _axes))
for _axes, _plain in enumerate((F.conv1d, F.conv2d, F.conv3d), 1):
    rule(_plain)(partial(_convolution, _CONVOLUTIONS[max(2, _axes)], _axes))
for _axes, _transposed in enumerate((F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d), 1):
    rule(_transposed)(partial(_transposed_convolution, _TRANSPOSED_CONVOLUTIONS[max(2, _axes)], _axes))
