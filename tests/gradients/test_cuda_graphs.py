"""A pass that is launched as a graph. Without CUDA, the graph is imitated by what sets it apart from a program."""

import pytest
import torch
from reference import (
    Model,
    assert_near,
    clipped_sum,
    examples_of,
    flat,
    gradients_by_loop,
    replaying,
    rows,
    uneven_loss,
)
from torch import nn, randn
from workloads import WORKLOADS, per_example_loss

import hushgrad as hg
from hushgrad.gradients import cuda_graphs, products, replay


class Graphs:
    """Counts the launches. An imitated graph reads the weights where they were, and writes its results in place."""

    def __init__(self, device):
        self.device = device
        self.launches = 0
        self.frozen_draws = False
        self._capture = cuda_graphs.capture if device == "cuda" else self._imitated

    def capture(self, run, device):
        launch = self._capture(run, device)

        def counted():
            self.launches += 1
            return launch()

        return counted

    def _imitated(self, run, _):
        shared = [(tensor, tensor.data) for tensor in run.__self__._program.shared]
        state = torch.get_rng_state()
        outputs = run()

        def launch():
            present = [tensor.data for tensor, _ in shared]
            for tensor, memory in shared:
                tensor.data = memory
            if self.frozen_draws:
                torch.set_rng_state(state)
            for kept, made in zip(outputs, run(), strict=True):
                kept.untyped_storage().copy_(made.untyped_storage())
            for (tensor, _), memory in zip(shared, present, strict=True):
                tensor.data = memory
            return outputs

        return launch


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))]
)
def graphs(request, monkeypatch):
    graphs = Graphs(request.param)
    monkeypatch.setattr(cuda_graphs, "capture", graphs.capture)
    if graphs.device == "cpu":
        monkeypatch.setattr(replay, "has_graphs", lambda _: True)
        monkeypatch.setattr(cuda_graphs, "free_memory", lambda _: 64 << 30)
        # A GPU has no products by oneDNN, so no graph may hold one.
        monkeypatch.setattr(products, "_MIN_MULTIPLICATIONS", torch.inf)
    with replaying(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield graphs


def warmed_up(graphs, model, loss, batch):
    engine = hg.ClippedGradient(model.to(graphs.device), loss, clip=0.7, microbatch_size=2)
    engine(batch)
    engine(batch)
    graphs.launches = 0
    return engine


def assert_equals_loop(engine, model, loss, batch):
    found = engine(batch)
    device = found.flat.device
    examples = examples_of(torch.utils._pytree.tree_map(lambda field: field.to(device), batch))
    assert_near(flat(found.gradients), clipped_sum(gradients_by_loop(model, loss, examples), engine.clip), 1e-3)
    assert_near(found.losses, torch.cat([loss(model, each).detach().view(1) for each in examples]), 1e-3)


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_reference_models_run_as_graphs_on_new_examples_and_weights(name, graphs):
    model, batch = WORKLOADS[name]()
    engine = warmed_up(graphs, model, per_example_loss, rows(batch, slice(2)))
    for parameter in model.parameters():
        parameter.data.mul_(0.9)
    assert_equals_loop(engine, model, per_example_loss, rows(batch, slice(2, 6)))
    assert graphs.launches == 2


def test_a_graph_is_dropped_once_a_weight_has_moved(graphs):
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
    engine = warmed_up(graphs, model, uneven_loss, randn(2, 4))
    old = model[2].weight.data
    model[2].weight.data = old * 3
    assert_equals_loop(engine, model, uneven_loss, randn(4, 4))
    assert graphs.launches == 0


@pytest.mark.parametrize("frozen_draws", [False, True])
def test_every_example_gets_dropout_of_its_own(frozen_draws, graphs):
    if frozen_draws and graphs.device == "cuda":
        pytest.skip("only an imitated graph can be made faulty")
    graphs.frozen_draws = frozen_draws
    model = nn.Sequential(nn.Linear(4, 200), nn.Dropout(), nn.Linear(200, 1))
    engine = warmed_up(graphs, model, uneven_loss, randn(2, 4))
    assert len(engine(torch.ones(6, 4)).losses.unique()) == 6
    assert graphs.launches == (0 if frozen_draws else 3)


WAITING = {
    "exponential": lambda self, x: torch.linalg.matrix_exp(self.a(x).view(-1, 2, 2) / 8).flatten(1),
    "fill": lambda self, x: self.a(x).masked_fill(x > 0, self.filler),
}


@pytest.mark.parametrize("kernel", WAITING)
def test_a_kernel_that_may_wait_for_the_device_is_never_captured(kernel, graphs, monkeypatch):
    captured = []
    monkeypatch.setattr(cuda_graphs, "capture", lambda *given: captured.append(given))
    model = Model(WAITING[kernel], a=nn.Linear(4, 4))
    model.register_buffer("filler", torch.tensor(0.5))
    engine = warmed_up(graphs, model, uneven_loss, randn(2, 4))
    assert_equals_loop(engine, model, uneven_loss, randn(4, 4))
    assert engine._replays._current is not None
    assert not captured


def test_a_pass_that_keeps_the_device_busy_gets_no_memory_of_its_own(graphs, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_MAX_BYTES_PER_KERNEL", 1000)
    model = nn.Linear(4, 10_000)
    assert_equals_loop(warmed_up(graphs, model, uneven_loss, randn(2, 4)), model, uneven_loss, randn(4, 4))
    assert graphs.launches == 0
