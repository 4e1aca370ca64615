"""Price a step on an H100 without one, by its operations, the bytes that they move and its synchronisations.

The real engine, noise and optimizer run on PyTorch's meta device, which has shapes and no values. Each kernel is priced
by the slower of its arithmetic and its memory traffic, and the host by a fixed time for each launch. The host runs
ahead of the device until a value is read back. This is a model for finding waste, and no measurement: it leaves out
Hushgrad's own Python, takes the keystream's copies to be hidden, and has no fused attention in either step.

python benchmarks/speed/priced_step.py [CASE ...] [--batch-size N] [--kernels]
"""

import argparse
import math
import warnings
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import arms
import cases
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hushgrad as hg
from hushgrad.gradients.state import ModelState

OPERATIONS_PER_SECOND = {torch.bfloat16: 600e12, torch.float32: 50e12, torch.float64: 50e12}
BYTES_PER_SECOND = 2.7e12
LAUNCH_SECONDS = 6e-6
FREE_BYTES = 70 << 30
WARM_UP_STEPS = 2
COLUMN_UNITS = {"kernels": 1, "operations": 1e12, "bytes": 1e9, "synchronisations": 1}
# The meta device has no random generator of its own.
META_BACKEND = SimpleNamespace(get_rng_state=lambda _: None, set_rng_state=lambda *_: None)

aten = torch.ops.aten
PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.addmm_, aten.baddbmm, aten.baddbmm_}
ALLOCATIONS = {aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided, aten._unsafe_view}
# These touch only the rows of a table that they are asked for.
LOOKUPS = {aten.embedding, aten.index, aten.index_select, aten.gather, aten.nll_loss_forward}
ROW_UPDATES = {aten.index_add_, aten.scatter_add_}


def on_device(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor) and value.is_meta]


def stored_bytes(tensor):
    """A dimension that is only broadcast is read once."""
    return tensor.itemsize * math.prod(
        size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride
    )


class PricedDevice(TorchDispatchMode):
    """Prices every kernel, and answers each read as a batch does in which nothing is amiss."""

    def __init__(self):
        super().__init__()
        self.start_over()

    def start_over(self):
        self.totals = Counter()
        self.seconds_by_kernel = Counter()
        self.host_time = 0
        self.device_time = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        operands = on_device([args, kwargs])
        answer = self.read_back(func, args, kwargs) if operands else None
        if answer is not None:
            self.totals["synchronisations"] += 1
            self.host_time = max(self.host_time, self.device_time)
            return answer
        result = func(*args, **kwargs)
        results = on_device(result)
        if results and not func.is_view and func.overloadpacket not in ALLOCATIONS:
            self.launch(func.overloadpacket, operands, results)
        return result

    def read_back(self, func, args, kwargs):
        if func is aten.equal.default:
            return True
        if func is aten._local_scalar_dense.default:
            return True if args[0].dtype == torch.bool else 0
        if func is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        return None

    def launch(self, kernel, operands, results):
        operations = 2 * results[0].numel() * operands[-1].shape[-2] if kernel in PRODUCTS else 0
        touched = operands + results
        if kernel in LOOKUPS:
            touched = results * 2
        elif kernel in ROW_UPDATES:
            touched = operands[-1:] * 3
        moved = sum(map(stored_bytes, touched))
        seconds = moved / BYTES_PER_SECOND
        if operations:
            seconds = max(seconds, operations / OPERATIONS_PER_SECOND[operands[-1].dtype])
        self.totals.update(kernels=1, operations=operations, bytes=moved)
        self.seconds_by_kernel[kernel.__name__] += seconds
        self.host_time += LAUNCH_SECONDS
        self.device_time = max(self.device_time, self.host_time) + seconds


class CopiedOnWrite:
    """Stands for a saved tensor on CUDA, which costs nothing unless the loss writes to it."""

    def __init__(self, tensor):
        self.tensor = tensor

    def restore(self):
        return False

    @staticmethod
    def free(saved):
        saved.clear()


def like_an_h100():
    stack = ExitStack()
    stack.enter_context(patch("hushgrad.gradients.passes.has_tensor_cores", lambda _: True))
    stack.enter_context(patch("hushgrad.gradients.microbatches.free_memory", lambda _: FREE_BYTES))
    stack.enter_context(patch("torch.get_device_module", lambda _: META_BACKEND))
    stack.enter_context(patch("hushgrad.randomness.generators.fresh_torch_state", lambda *_: torch.get_rng_state()))
    stack.enter_context(patch("torch.is_autocast_enabled", lambda *_: False))
    stack.enter_context(patch("torch.set_autocast_enabled", lambda *_: None))
    # The checks before the first step need values.
    stack.enter_context(patch("hushgrad.gradients.guard.validate_modules"))
    stack.enter_context(patch("hushgrad.gradients.guard.refuse_stateful_loss"))
    stack.enter_context(patch("hushgrad.gradients.engine.check_loss_is_per_example"))
    stack.enter_context(patch.object(ModelState, "_saved_tensor_type", CopiedOnWrite))
    return stack


def priced(arm, case, batch_size):
    """Return the device after one step of `arm`."""
    with torch.device("meta"):
        model, batch = case.build()
    # With as many examples as the batch size, every Poisson batch is exactly that large.
    data = tuple(torch.ones(batch_size, *field.shape[1:], dtype=field.dtype) for field in batch)
    with like_an_h100(), PricedDevice() as device:
        step = arm(model, data if arm is arms.hushgrad else [field.to("meta") for field in data], batch_size)
        for _ in range(WARM_UP_STEPS):
            step()
        device.start_over()
        step()
    return device


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all of {', '.join(cases.LARGE)}")
    parser.add_argument("--batch-size", type=int, help="in place of each case's own")
    parser.add_argument("--kernels", action="store_true", help="list the kernels that cost most")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", hg.SlowPathWarning)
    print("| Case | Step | Kernels | TFLOP | GB moved | Synchronisations | Priced time | Throughput |")
    print("|---" * 8 + "|")
    for name in options.cases or cases.LARGE:
        case = cases.LARGE[name]
        batch_size = options.batch_size or case.batch_size
        devices = {
            "ordinary": priced(arms.ordinary, case, batch_size),
            "private": priced(arms.hushgrad, case, batch_size),
        }
        for kind, device in devices.items():
            cells = [f"{device.totals[key] / unit:,.0f}" for key, unit in COLUMN_UNITS.items()]
            cells.append(f"{1000 * device.device_time:.0f} ms")
            throughput = devices["ordinary"].device_time / device.device_time
            print(f"| {name} | {kind} | {' | '.join(cells)} | {throughput:.2f} |", flush=True)
            if options.kernels:
                costliest = device.seconds_by_kernel.most_common(12)
                print(", ".join(f"{kernel} {1000 * seconds:.1f}" for kernel, seconds in costliest))


if __name__ == "__main__":
    main()
