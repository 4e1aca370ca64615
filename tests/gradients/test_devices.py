"""The same code on an accelerator, and what it needs to be fast there."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch
from reference import assert_matches_loop, assert_near, engine_sum, flat, rows, uneven_loss
from runs import classifier_run
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from workloads import WORKLOADS, per_example_loss

import hushgrad as hg

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def set_precision():
    with contextlib.ExitStack() as undo:

        def change(operation, precision):
            undo.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
            operation.fp32_precision = precision

        yield change


@pytest.mark.parametrize("name", ["mlp", "resnet", "transformer", "embedding"])
def test_a_microbatch_reads_one_value_back_however_many_layers_it_has(name):
    model, batch = WORKLOADS[name]()
    engine, batch = hg.ClippedGradient(model, per_example_loss, clip=1, microbatch_size=4), rows(batch, slice(4))
    engine(batch)
    with profile(activities=[ProfilerActivity.CPU]) as recording:
        engine(batch)
    waits = [event for event in recording.events() if event.name in ("aten::_local_scalar_dense", "aten::nonzero")]
    assert len(waits) == 1


def test_reduced_precision_products_are_off_only_while_clipping(monkeypatch, set_precision):
    set_precision(torch.backends.mkldnn.matmul, "bf16")
    seen, product = [], torch.Tensor.addmm_

    def watched(*args):
        seen.append(torch.backends.mkldnn.matmul.fp32_precision)
        return product(*args)

    monkeypatch.setattr(torch.Tensor, "addmm_", watched, raising=False)
    engine_sum(nn.Linear(3, 2), uneven_loss, torch.randn(2, 3))
    assert (seen, torch.backends.mkldnn.matmul.fp32_precision) == (["ieee"], "bf16")


@needs_cuda
@pytest.mark.parametrize("name", WORKLOADS)
def test_cuda_gives_the_sum_of_the_loop_and_of_the_cpu(name, set_precision):
    set_precision(torch.backends.cudnn.conv, "ieee")
    model, batch = WORKLOADS[name]()
    batch, moved = rows(batch, slice(8)), copy.deepcopy(model).cuda()
    assert_matches_loop(moved, per_example_loss, tuple(field.cuda() for field in batch), tolerance=1e-3)
    expected = engine_sum(model, per_example_loss, batch)
    assert_near(engine_sum(moved, per_example_loss, batch).cpu(), expected, 1e-3)


@needs_cuda
def test_tf32_keeps_the_bound(set_precision):
    set_precision(torch.backends.cuda.matmul, "tf32")
    total = engine_sum(nn.Linear(256, 256).cuda(), uneven_loss, torch.randn(1, 8, 256), clip=0.01)
    assert total.norm().item() == pytest.approx(0.01, rel=1e-4)


@needs_cuda
def test_noise_on_cuda_has_its_size_and_is_fresh():
    model = nn.Linear(4, 20_000).cuda()
    seen = torch.stack([model.bias.grad.clone() for _ in classifier_run(model, noise_multiplier=50)]).cpu()
    assert seen.std(1).tolist() == pytest.approx([1] * 3, rel=0.03)
    assert (seen.corrcoef() - torch.eye(3)).abs().max() < 0.045


class RoundsByShape(TorchDispatchMode):
    """Stands for a library that picks its kernel by shape: each number of rows splits a product's sum elsewhere."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is not torch.ops.aten.mm.default or args[0].dtype != torch.bfloat16:
            return func(*args, **(kwargs or {}))
        left, right = (operand.float() for operand in args)
        cut = len(left) % left.shape[1]
        return (left[:, :cut] @ right[:cut]).bfloat16() + (left[:, cut:] @ right[cut:]).bfloat16()


@pytest.mark.parametrize("microbatch_size", [None, 8])
@pytest.mark.parametrize("precision", ["weights", "autocast in the loss", "autocast around it"])
def test_in_bfloat16_one_more_example_does_not_change_how_the_others_are_rounded(precision, microbatch_size):
    model = nn.Sequential(nn.Linear(32, 64, bias=False), nn.ReLU(), nn.Linear(64, 32, bias=False))
    batch = torch.randn(41, 32)
    if precision == "weights":
        model = model.bfloat16()
        batch = batch.bfloat16()

    def loss(model, x):
        with torch.autocast("cpu", enabled=precision != "weights"):
            return model(x).float().square().sum(1)

    def clipped(rows):
        with RoundsByShape(), torch.autocast("cpu", enabled=precision == "autocast around it"):
            return engine_sum(model, loss, rows, 0.01, microbatch_size=microbatch_size)

    added = clipped(batch) - clipped(batch[1:])
    assert (added - clipped(batch[:1])).norm() <= 1e-4 * 0.01


def test_after_running_out_of_memory_the_failed_pass_is_freed_and_the_microbatch_halved():
    alive = weakref.WeakSet()

    class Limited(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func is torch.ops.aten.tanh.default:
                if sum(storage.nbytes() for storage in alive) + result.nbytes > 3 * 5 * 8 * 4:
                    raise torch.OutOfMemoryError("out of memory")
                alive.add(result.untyped_storage())
            return result

    model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(8, 8), nn.Tanh())))
    batch = torch.randn(24, 8)
    engine = hg.ClippedGradient(model, uneven_loss, clip=1, microbatch_size=12)
    engine(batch[:1])
    gc.disable()
    try:
        with Limited():
            found = flat(engine(batch).gradients)
    finally:
        gc.enable()
    assert engine.fallback is None
    assert_near(found, engine_sum(model, uneven_loss, batch))
