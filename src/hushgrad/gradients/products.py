"""Products of float32 matrices, by the faster of PyTorch's two CPU libraries.

PyTorch gives such products to MKL, which leaves the AVX-512 units of AMD's processors idle. Its oneDNN kernels use
them, and are twice as fast there. Everywhere else, and for small matrices, these functions are the usual operations.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hushgrad.gradients import internals

# oneDNN takes 25 microseconds longer to call, and half a millisecond to prepare each new shape.
_MIN_MULTIPLICATIONS = 1 << 23
_MIN_ROWS = 16
# oneDNN adds long runs of terms one after another. In runs of this length it rounds no worse than MKL does, which the
# accumulator's limits rest on.
_SUMMED_ROWS = 192


def prefers_onednn(matrix: Tensor, multiplications: int) -> bool:
    """Return whether a product with `matrix`, of so many multiplications, is faster by oneDNN."""
    return (
        multiplications >= _MIN_MULTIPLICATIONS
        and _is_amd_with_avx512()
        and type(matrix) in (Tensor, nn.Parameter)
        and matrix.is_cpu
        and matrix.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
    )


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `F.linear` of a matrix of `rows`. A gradient may reach only the rows, and only once."""
    is_plain = rows.dtype == weight.dtype and type(rows) is Tensor and rows.is_cpu and len(rows) >= _MIN_ROWS
    is_plain = is_plain and rows.shape[1] == weight.shape[1] and (bias is None or bias.dtype == weight.dtype)
    if is_plain and prefers_onednn(weight, len(rows) * weight.numel()):
        return _Linear.apply(rows, weight, bias)
    return F.linear(rows, weight, bias)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left.T @ right` to `total`. All three have one type."""
    if not prefers_onednn(total, len(left) * total.numel()) or len(left) < 4 * _MIN_ROWS:
        total.addmm_(left.t(), right)
        return
    runs = -(-len(left) // _SUMMED_ROWS)
    for some_left, some_right in zip(left.tensor_split(runs), right.tensor_split(runs), strict=True):
        total.add_(_product(some_left.t(), some_right))


def batched_product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """Return `torch.bmm(left, right, out=out)`."""
    if not prefers_onednn(left, left.shape[1:].numel() * right.shape[2]):
        return torch.bmm(left, right, out=out)
    out = left.new_empty(*left.shape[:2], right.shape[2]) if out is None else out
    for one_left, one_right, product in zip(left.unbind(), right.unbind(), out.unbind(), strict=True):
        product.copy_(_product(one_left, one_right))
    return out


def transposed(matrices: Tensor) -> Tensor:
    """Return `matrices.mT.contiguous()` several times faster, on a CPU. No matrix may be empty."""
    height, width = matrices.shape[-2:]
    # Shuffling the channels of one pixel is a transposition.
    pixels = matrices.contiguous().view(-1, 1, 1, height * width).permute(0, 3, 1, 2)
    return torch.channel_shuffle(pixels, height).view(matrices.mT.shape)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(weight)
        return _product(rows, weight.t(), bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        (weight,) = context.saved_tensors
        return _product(gradient, weight) if context.needs_input_grad[0] else None, None, None


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    # With gaps between its rows, oneDNN would give the weight to a kernel that is hundreds of times slower.
    weight = right.t() if right.is_contiguous() else right.t().contiguous()
    rows = transposed(left.t()) if left.t().is_contiguous() else left
    return internals.onednn_linear(rows, weight, None if bias is None else bias.contiguous())


@cache
def has_intel_kernels() -> bool:
    """Return whether MKL runs the kernels that it has for Intel's processors, which favour other shapes."""
    return "Intel" in torch.cpu.get_capabilities().get("cpu_name", "") and torch.backends.mkl.is_available()


@cache
def _is_amd_with_avx512() -> bool:
    capabilities = torch.cpu.get_capabilities()
    is_amd = "AMD" in capabilities.get("cpu_name", "")
    return is_amd and bool(capabilities.get("avx512_f")) and torch.backends.mkldnn.is_available()
