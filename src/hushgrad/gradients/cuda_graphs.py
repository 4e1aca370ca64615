"""Launching all the kernels of a small recorded pass in one call, as a CUDA graph.

A graph fixes the address of every tensor, and keeps its own memory. So it is made only of a pass whose kernels take
less time than launching them. It is used only if it gives what the program gives, and while the weights have not moved.
"""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from hushgrad.data.records import rows_of
from hushgrad.devices import free_memory, sent
from hushgrad.gradients import internals
from hushgrad.gradients.internals import Operator
from hushgrad.gradients.recording import Program
from hushgrad.randomness.generators import dry_run, position, torch_generators

# A GPU writes about this much in the time that the host takes to launch a kernel.
_MAX_BYTES_PER_KERNEL = 8 << 20
_FREE_MEMORY_FRACTION = 1 / 8
# A kernel that waits for the device ends a capture, which PyTorch does not always survive. Those of these kinds do not.
_SAFE_TAGS = {torch.Tag.pointwise, torch.Tag.reduction}
_SAFE_NAMES = (
    *("mm", "addmm", "bmm", "baddbmm", "convolution", "native_", "_fused_rms_norm", "_scaled_dot_product"),
    *("_softmax", "_safe_softmax", "_log_softmax", "nll_loss", "max_pool", "avg_pool", "_adaptive_avg_pool"),
    *("embedding", "index_select", "index_add", "gather", "scatter_add", "sort", "searchsorted", "masked_fill"),
    *("empty", "zero", "ones", "full", "fill", "new_", "arange", "scalar_tensor", "bernoulli", "tril", "triu"),
    *("cat", "stack", "constant_pad", "copy", "_to_copy", "_unsafe_view", "select_backward", "slice_backward"),
    *("gelu_backward", "leaky_relu", "elu_backward", "hardtanh_backward", "silu_backward"),
)
_READ_A_VALUE = {torch.ops.aten.masked_fill.Tensor, torch.ops.aten.masked_fill_.Tensor}
# Graphs are compared with their programs under this many seeds, which shows a draw that was frozen.
_SEEDS = 2


class GraphedProgram:
    """Calls a program on inputs that stay in one place on the device, as a graph where that is safe.

    A call's results are overwritten by the next.

    Args:
        program: A function of a microbatch's rows and columns.
        inputs: Such arguments, on the device, with as many rows in each column as the program reads. They are kept.
    """

    def __init__(self, program: Program, inputs: Sequence[Tensor]) -> None:
        self._program = program
        self._inputs = inputs
        self._device = inputs[0].device
        self._launch: Callable[[], list[Tensor]] | None = None
        if self._is_worth_capturing() and all(map(_can_capture, program.operators)):
            with internals.below_autograd():
                launch = capture(self._run, self._device)
                if all(self._agrees(launch, seed) for seed in range(_SEEDS)):
                    self._launch = launch
        self._captured_addresses = self._addresses()

    def __call__(self, rows: Tensor, *columns: Tensor) -> list[Tensor]:
        """Return what the program gives for these `rows` of the `columns`, which may be on any device."""
        for kept, column in zip(self._inputs[1:], columns, strict=True):
            chosen = rows_of(column, rows)
            assert isinstance(chosen, Tensor)
            kept.copy_(sent(chosen, self._device))
        if self._launch is not None and self._addresses() != self._captured_addresses:
            self._launch = None
        return self._run() if self._launch is None else self._launch()

    def _run(self) -> list[Tensor]:
        return self._program(*self._inputs)

    def _addresses(self) -> list[tuple[int, int]]:
        return [(internals.address(tensor), int(tensor.storage_offset())) for tensor in self._program.shared]

    def _is_worth_capturing(self) -> bool:
        program = self._program
        room = (free_memory(self._device) or 0) * _FREE_MEMORY_FRACTION
        # What is read on the host would be frozen into the graph.
        stays_on_device = program.devices == {self._device}
        return stays_on_device and program.written_bytes <= min(room, _MAX_BYTES_PER_KERNEL * len(program.operators))

    def _agrees(self, launch: Callable[[], list[Tensor]], seed: int) -> bool:
        """Return whether the graph gives the program's results, and uses up as many random draws."""
        generators = torch_generators(self._device)
        with dry_run(generators, seed):
            expected = self._run()
            positions = list(map(position, generators))
        with dry_run(generators, seed):
            found = launch()
            return list(map(position, generators)) == positions and all(map(_are_close, found, expected))


def has_graphs(device: torch.device) -> bool:
    """Return whether passes on `device` can be captured."""
    return device.type == "cuda" and torch.version.hip is None


def capture(run: Callable[[], list[Tensor]], device: torch.device) -> Callable[[], list[Tensor]]:
    """Return a function that launches the kernels of `run` again, and returns the same tensors with new values."""
    graph = torch.cuda.CUDAGraph()
    stream = _capture_stream(device)
    torch.cuda.synchronize(device)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        run()  # Libraries set up their workspaces at their first call on a stream.
        stream.synchronize()
        # The threads that copy the noise's bits go on meanwhile.
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            outputs = run()
        finally:
            graph.capture_end()
    torch.cuda.synchronize(device)

    def launch() -> list[Tensor]:
        graph.replay()
        return outputs

    return launch


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch lends its streams in turn. One of another priority is never the one that copies the noise's bits."""
    return torch.cuda.Stream(device, priority=-1)


def _can_capture(operator: Operator) -> bool:
    name = operator.overloadpacket.__name__
    is_safe_kind = bool(_SAFE_TAGS.intersection(operator.tags)) or name.startswith(_SAFE_NAMES)
    return is_safe_kind and operator not in _READ_A_VALUE


def _are_close(found: Tensor, expected: Tensor) -> bool:
    """Some kernels add in no fixed order."""
    return torch.allclose(found, expected, rtol=1e-2, atol=1e-6, equal_nan=True)
