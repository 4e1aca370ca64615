"""Layers that normalise within one example, then scale and shift."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad.gradients.factors import Dense
from hushgrad.gradients.rules.registry import rule, value_of
from hushgrad.gradients.tape import Decline, Tape


@rule(F.layer_norm)
def layer_norm(
    tape: Tape,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Run layer normalisation, and record the gradients of its scale and shift."""
    normalise = partial(F.layer_norm, normalized_shape=normalized_shape, eps=eps)
    return _over_features(tape, normalise, input, len(normalized_shape), weight, bias)


@rule(F.rms_norm)
def rms_norm(
    tape: Tape,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """Run RMS normalisation, and record the gradients of its scale."""
    if eps is None and input.element_size() < 4:
        raise Decline  # The default follows the input's precision, and gradients are taken in a wider one.

    def normalise(inputs: Tensor, weight: Tensor | None = None, bias: None = None) -> Tensor:
        return F.rms_norm(inputs, list(normalized_shape), weight, eps)

    return _over_features(tape, normalise, input, len(normalized_shape), weight, None)


@rule(F.group_norm)
def group_norm(
    tape: Tape,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Run group normalisation, and record the gradients of its scale and shift."""
    inputs = tape.physical(input)
    if not tape.changed_layout or input.ndim < 3:
        return _over_channels(tape, partial(F.group_norm, num_groups=num_groups, eps=eps), inputs, weight, bias)
    channels = input.shape[1]
    affine = [
        inputs.new_full((channels,), fill) if given is None else given for given, fill in ((weight, 1), (bias, 0))
    ]
    if any(part.shape != (channels,) for part in affine) or channels % num_groups or not inputs.numel():
        raise Decline
    precise = torch.float64 if inputs.dtype == torch.float64 else torch.float32
    scale, shift = (tape.physical(part).to(precise).view(tape.size, 1, 1, channels) for part in affine)
    pixels = inputs.movedim(2, -1)
    output = _ChannelsLastGroupNorm.apply(pixels.flatten(2, -2).to(precise), scale, shift, num_groups, eps)
    return tape.batched(output.to(inputs.dtype).view(pixels.shape).movedim(-1, 2))


class _ChannelsLastGroupNorm(torch.autograd.Function):
    """Group normalisation of (examples, images, pixels, channels), with a scale and a shift for each example.

    PyTorch's kernel for this layout is slow where groups are narrow, loses a small variance beside a large mean, and
    does not give the sums that are each example's gradients.
    """

    @staticmethod
    def forward(context: Any, pixels: Tensor, scale: Tensor, shift: Tensor, groups: int, eps: float) -> Tensor:
        centred = pixels - _group_means(pixels.mean(2, keepdim=True), groups)
        output = centred.square()
        inverse_std = (_group_means(output.mean(2, keepdim=True), groups) + eps).rsqrt()
        context.groups = groups
        context.save_for_backward(centred, inverse_std, scale)
        return torch.addcmul(shift, centred, scale * inverse_std, out=output)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        centred, inverse_std, scale = context.saved_tensors
        of_pixels = centred * gradient
        of_scale = of_pixels.sum(2, keepdim=True) * inverse_std
        of_shift = gradient.sum(2, keepdim=True)
        per_pixel = inverse_std / -centred.shape[2]
        through_mean = _group_means(of_shift * scale, context.groups) * per_pixel
        through_variance = _group_means(of_scale * scale, context.groups) * per_pixel * inverse_std
        torch.addcmul(through_mean, centred, through_variance, out=of_pixels).addcmul_(gradient, scale * inverse_std)
        return of_pixels, of_scale.sum(1, keepdim=True), of_shift.sum(1, keepdim=True), None, None


def _group_means(by_channel: Tensor, groups: int) -> Tensor:
    """Return, for each channel along the last dimension, the mean over its group."""
    grouped = by_channel.unflatten(-1, (groups, -1))
    return grouped.mean(-1, keepdim=True).expand_as(grouped).flatten(-2)


@rule(F.batch_norm)
def batch_norm(
    tape: Tape,
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Run batch normalisation with fixed statistics, which treats each example alone. Training mode is declined."""
    if training:
        raise Decline
    mean = tape.weight(running_mean).value
    variance = tape.weight(running_var).value

    def normalise(inputs: Tensor, **affine: Tensor | None) -> Tensor:
        like = inputs if not affine else mean
        return F.batch_norm(inputs, mean.to(like), variance.to(like), affine.get("weight"), affine.get("bias"), eps=eps)

    return _over_channels(tape, normalise, tape.physical(input), weight, bias)


def _over_features(
    tape: Tape,
    normalise: Callable[..., Tensor],
    input: Tensor,
    dimensions: int,
    weight: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    if input.ndim < dimensions:
        raise Decline  # The statistics would reach across the examples.
    size = tape.size
    width = input.shape[-dimensions:].numel()

    def total(values: Tensor) -> Tensor:
        by_token = values.reshape(size, -1, width)
        return by_token[:, 0] if by_token.shape[1] == 1 else by_token.sum(1)

    return tape.batched(_scale_and_shift(tape, normalise, total, tape.physical(input), weight, bias))


def _over_channels(
    tape: Tape, normalise: Callable[..., Tensor], inputs: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    if inputs.ndim < 3:
        raise Decline
    size = tape.size
    channels = inputs.shape[2]

    def total(values: Tensor) -> Tensor:
        return values.movedim(1, -1).reshape(size, -1, channels).sum(1)

    output = _scale_and_shift(tape, normalise, total, inputs.flatten(0, 1), weight, bias)
    return tape.batched(output.unflatten(0, (size, -1)))


def _scale_and_shift(
    tape: Tape,
    normalise: Callable[..., Tensor],
    total: Callable[[Tensor], Tensor],
    inputs: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    scale = tape.optional_weight(weight)
    shift = tape.optional_weight(bias)
    if (scale is not None and scale.transposed) or (shift is not None and shift.transposed):
        raise Decline
    output = normalise(inputs, weight=value_of(scale), bias=value_of(shift))
    tape.record(output, scale, lambda g, x: Dense(total(normalise(x).mul_(g))), inputs)
    tape.record(output, shift, lambda g: Dense(total(g)))
    return output
