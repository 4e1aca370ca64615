"""A replayed pass equals the per-example loop, keeps examples apart, and follows every change that the loss can see."""

import itertools
import random
import subprocess
import sys
import time
import types
import warnings
from collections import namedtuple
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference import (
    Model,
    assert_near,
    clipped_sum,
    dot_product,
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
from hushgrad.data import Population
from hushgrad.gradients import recording, replay

SCALE = 1.0


@pytest.fixture
def tries():
    with replaying() as noted:
        yield noted


def network():
    return nn.Sequential(nn.Linear(4, 5), nn.LeakyReLU(0.1), nn.Linear(5, 3))


def assert_equals_loop(engine, model, loss, batch, tolerance=1e-4):
    found = engine(batch)
    expected = gradients_by_loop(model, loss, examples_of(batch))
    torch.testing.assert_close(found.norms.double(), expected.norm(dim=1), rtol=tolerance, atol=1e-6)
    assert_near(flat(found.gradients), clipped_sum(expected, engine.clip), tolerance)


def warmed_up(model, loss, batch, **settings):
    engine = hg.ClippedGradient(model, loss, clip=0.7, **settings)
    engine(batch)
    engine(batch)
    return engine


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_reference_models_are_replayed_on_new_examples_and_weights(name, tries):
    model, batch = WORKLOADS[name]()
    engine = warmed_up(model, per_example_loss, rows(batch, slice(3)))
    for parameter in model.parameters():
        parameter.data = parameter.data * 0.9
    tries.clear()
    assert_equals_loop(engine, model, per_example_loss, rows(batch, slice(3, 6)))
    assert tries == [True]


@pytest.mark.parametrize("size", [1, 30, 65, 129])
def test_a_batch_of_any_size_is_replayed_and_padding_adds_nothing(size, tries):
    model, x = network(), randn(size, 4)
    engine = warmed_up(model, uneven_loss, randn(60, 4))
    tries.clear()
    assert_equals_loop(engine, model, uneven_loss, x)
    assert set(tries) == {True}
    assert len(engine(x).losses) == size


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e30, 0.0])
@pytest.mark.parametrize("place", [0, 66])
def test_one_more_example_moves_a_replayed_sum_by_at_most_the_bound(value, place, tries):
    model, x = network(), randn(66, 4)
    engine = warmed_up(model, uneven_loss, x)
    more = torch.cat([x[:place], torch.full((1, 4), value), x[place:]])
    with_it, without = engine(more), engine(x)
    assert all(tries[-3:])
    assert (with_it.flat - without.flat).norm() <= 0.7 * (1 + 1e-4)
    torch.testing.assert_close(torch.cat([with_it.norms[:place], with_it.norms[place + 1 :]]), without.norms)


def test_even_a_change_that_goes_unnoticed_keeps_the_bound(tries, monkeypatch):
    settings, x = Settings(), randn(80, 4)
    engine = warmed_up(network(), lambda m, x: scaled_loss(m, x, settings.scale), x[:60])
    monkeypatch.setattr(replay.Reads, "are_unchanged", lambda _: True)
    settings.scale = -1.0
    sums = torch.stack([engine(x[:size]).flat for size in range(1, 80)])
    assert sums.diff(dim=0).norm(dim=1).max() <= 0.7 * (1 + 1e-4)


def test_an_example_that_a_kernel_refuses_runs_alone_and_the_others_are_still_replayed(tries, monkeypatch):
    settings, x = Settings(), torch.rand(21, 4)

    def loss(model, x):
        try:
            root = torch.linalg.cholesky(1 + x[:, :1, None])[:, 0, 0]
        except RuntimeError:
            root = 1
        return scaled_loss(model, x, settings.scale) * root

    model = network()
    engine = warmed_up(model, loss, x)
    x[7, 0] = -5
    assert_equals_loop(engine, model, loss, x)
    monkeypatch.setattr(replay.Reads, "are_unchanged", lambda _: True)
    settings.scale = -1.0
    assert (engine(x).flat - engine(x[x[:, 0] >= 0]).flat).norm() <= 0.7 * (1 + 1e-4)
    assert tries[-1]


def test_records_that_may_have_many_shapes_are_never_replayed(tries):
    model, data = network(), [(row,) for row in randn(40, 4)]
    settings = {"noise_multiplier": 1, "steps": 5, "batch_size": 10}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with warnings.catch_warnings(action="ignore", category=hg.UtilityWarning):
        list(hg.PrivateTraining(model, optimizer, data, lambda m, batch: uneven_loss(m, batch[0]), **settings))
    assert set(tries) == {False}


def test_a_copy_that_is_made_in_inference_mode_is_replayed_as_a_copy(tries):
    matrix = randn(4, 4)

    def loss(model, x):
        with torch.inference_mode():
            target = x @ matrix.t().contiguous()
        return (model(x) - target).square().sum(1)

    model, x = nn.Linear(4, 4), randn(5, 4)
    assert_equals_loop(warmed_up(model, loss, x), model, loss, x)
    assert tries[-1]


def test_in_reduced_precision_every_replay_has_one_shape(tries):
    model, x = nn.Sequential(nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 3)), randn(41, 300)
    with torch.autocast("cpu", torch.bfloat16):
        engine = hg.ClippedGradient(model, uneven_loss, clip=1)
        engine.expect(64, Population(x))
        engine(x)
        tries.clear()
        with_it, without = engine(x), engine(x[1:])
    assert tries == [True] * 6
    assert engine._replays._current.sizes == [16]
    assert torch.equal(with_it.norms[1:], without.norms)


def test_recurrent_layers_and_autocast_in_the_loss_are_replayed(tries):
    def loss(model, x):
        with torch.autocast("cpu", enabled=False):
            return uneven_loss(model, x)

    model, x = Model(lambda self, x: self.rnn(x)[0], rnn=nn.LSTM(4, 5, batch_first=True)), randn(3, 6, 4)
    engine = warmed_up(model, loss, x)
    assert_equals_loop(engine, model, loss, randn(3, 6, 4))
    assert tries[-1]


def test_a_recording_holds_nothing_of_the_examples(tries, monkeypatch):
    recorded = []
    record = replay._record
    monkeypatch.setattr(replay, "_record", lambda *args: recorded.append(args[2]) or record(*args))
    warmed_up(network(), uneven_loss, randn(5, 4))
    assert recorded
    assert not any(column.any() for group in recorded for column in group.columns)


def test_dropout_is_drawn_anew_for_every_example_and_replay(tries):
    model, loss = dot_product(400)
    model = nn.Sequential(nn.Dropout(0.25), model)
    x = torch.ones(2, 400)
    engine = warmed_up(model, loss, x)
    engine.clip = 1e6
    sums = [engine(x).flat * 0.75 for _ in range(2)]
    assert tries[-2:] == [True, True]
    assert not torch.equal(*sums)
    assert torch.cat(sums).round().long().bincount().div(800).tolist() == pytest.approx(
        [1 / 16, 6 / 16, 9 / 16], abs=0.06
    )


@dataclass(slots=True)
class Settings:
    scale: float = 1.0


class Scaled(nn.Linear):
    factor = 1.0

    def forward(self, x):
        return super().forward(x) * self.factor


def scaled_loss(model, x, scale=1.0):
    return uneven_loss(model, x) * scale


def a_global(patch):
    return network(), lambda m, x: scaled_loss(m, x, SCALE), lambda: patch.setitem(globals(), "SCALE", 3.0)


def a_closure(patch):
    scale = 1.0

    def change():
        nonlocal scale
        scale = 3.0

    return network(), lambda m, x: scaled_loss(m, x, scale), change


def an_entry(patch):
    table = {"scales": [1.0]}
    return network(), lambda m, x: scaled_loss(m, x, table["scales"][0]), lambda: table["scales"].insert(0, 3.0)


def a_key(patch):
    key = type("Key", (), {})()
    key.scale = 1.0
    table = {key: 0}
    return network(), lambda m, x: scaled_loss(m, x, sum(k.scale for k in table)), lambda: setattr(key, "scale", 3.0)


def a_callback_of_an_operation(patch):
    settings = Settings()
    triplet = nn.TripletMarginWithDistanceLoss(distance_function=lambda a, b: (a - b).sum(1) * settings.scale, margin=9)
    return network(), lambda m, x: triplet(m(x), m(2 * x), m(-x)), lambda: setattr(settings, "scale", 3.0)


def a_slot(patch):
    settings = Settings()
    return network(), lambda m, x: scaled_loss(m, x, settings.scale), lambda: setattr(settings, "scale", 3.0)


def an_attribute_of_a_python_module(patch):
    config = types.ModuleType("config")
    config.scale = 1.0
    return network(), lambda m, x: scaled_loss(m, x, config.scale), lambda: setattr(config, "scale", 3.0)


def an_attribute_that_a_python_module_gains(patch):
    config = types.ModuleType("config")

    def loss(model, x):
        try:
            return scaled_loss(model, x, config.scale)
        except AttributeError:
            return scaled_loss(model, x)

    return network(), loss, lambda: setattr(config, "scale", 3.0)


def a_keyword_of_a_partial(patch):
    loss = partial(scaled_loss, scale=1.0)
    return network(), loss, lambda: loss.keywords.update(scale=3.0)


def a_default(patch):
    return network(), scaled_loss, lambda: patch.setattr(scaled_loss, "__defaults__", (3.0,))


def a_class_attribute(patch):
    return Scaled(4, 3), uneven_loss, lambda: patch.setattr(Scaled, "factor", 3.0)


def a_method_of_pytorch(patch):
    return network(), uneven_loss, lambda: patch.setattr(nn.LeakyReLU, "forward", lambda self, x: x.tanh())


def a_function_of_pytorch(patch):
    return network(), uneven_loss, lambda: patch.setattr(F, "leaky_relu", lambda x, *_: x.tanh())


def a_layers_setting(patch):
    model = network()
    return model, uneven_loss, lambda: setattr(model[1], "negative_slope", 0.9)


def a_layer(patch):
    model = network()
    return model, uneven_loss, lambda: model.__setitem__(1, nn.Tanh())


def a_new_hook(patch):
    model = network()
    return model, uneven_loss, lambda: model[0].register_forward_hook(lambda _, __, y: 3 * y)


def a_global_hook(patch):
    hooks = nn.modules.module._global_forward_hooks
    return network(), uneven_loss, lambda: patch.setitem(hooks, -1, lambda _, __, y: 2 * y)


def a_gradient_hook(patch):
    model = network()
    return model, uneven_loss, lambda: model[0].weight.register_hook(lambda gradient: 3 * gradient)


def a_frozen_layer(patch):
    model = network()
    return model, uneven_loss, lambda: model[0].requires_grad_(False)


def the_values_of_a_tensor(patch):
    scale = torch.ones(())
    return network(), lambda m, x: scaled_loss(m, x, scale), lambda: scale.data.fill_(3)


def the_shape_of_a_tensor(patch):
    weights = torch.ones(2)
    return network(), lambda m, x: scaled_loss(m, x, len(weights)), lambda: setattr(weights, "data", torch.ones(3))


def a_teacher(patch):
    teacher = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.1)).requires_grad_(False)
    return network(), lambda m, x: uneven_loss(m, teacher(x)), lambda: setattr(teacher[1], "negative_slope", 0.9)


def the_learning_rate(patch):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    groups = optimizer.param_groups
    return model, lambda m, x: scaled_loss(m, x, groups[0]["lr"]), lambda: groups[0].update(lr=3.0)


@pytest.mark.filterwarnings("ignore::hushgrad.SlowPathWarning")
@pytest.mark.parametrize(
    "case",
    [
        a_global,
        a_closure,
        an_entry,
        a_key,
        a_callback_of_an_operation,
        a_slot,
        an_attribute_of_a_python_module,
        an_attribute_that_a_python_module_gains,
        a_keyword_of_a_partial,
        a_default,
        a_class_attribute,
        a_method_of_pytorch,
        a_function_of_pytorch,
        a_layers_setting,
        a_layer,
        a_new_hook,
        a_global_hook,
        a_gradient_hook,
        a_frozen_layer,
        the_values_of_a_tensor,
        the_shape_of_a_tensor,
        a_teacher,
        the_learning_rate,
    ],
)
def test_a_change_between_steps_takes_effect_at_once(case, tries, monkeypatch):
    model, loss, change = case(monkeypatch)
    x = randn(5, 4)
    engine = warmed_up(model, loss, x)
    before = engine(x).norms
    assert tries[-1]
    change()
    assert not torch.allclose(engine(x).norms, before)
    for _ in range(8):
        assert_equals_loop(engine, model, loss, x)


ARRAY = np.ones(1)
TENSOR = torch.ones(1)
NUMBERS = itertools.repeat(1.0)


def imports(model, x):
    import os

    return scaled_loss(model, x, len(os.sep))


def swallows_errors(model, x):
    try:
        scale = 2 * TENSOR.item()
    except BaseException:
        scale = 1.0
    return scaled_loss(model, x, scale)


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, x: scaled_loss(m, x, ARRAY[0]),
        lambda m, x: scaled_loss(m, x, TENSOR.item()),
        lambda m, x: scaled_loss(m, x, TENSOR.tolist()[0]),
        lambda m, x: scaled_loss(m, x, torch.tensor([TENSOR[0]])),
        lambda m, x: scaled_loss(m, x, len(TENSOR.nonzero())),
        lambda m, x: scaled_loss(m, x, len(TENSOR[TENSOR > 0])),
        lambda m, x: scaled_loss(m, x, 2.0 if x.sum() > -100 else 1.0),
        lambda m, x: scaled_loss(m, x, min(1.0, time.time())),
        lambda m, x: scaled_loss(m, x, min(1.0, 1 + random.getstate()[0])),
        lambda m, x: scaled_loss(m, x, min(1, torch.initial_seed() + 1)),
        lambda m, x: scaled_loss(m, x, max(zip(NUMBERS, [0]))[0]),  # noqa: B905
        lambda m, x: scaled_loss(m, x, globals()["SCALE"]),
        lambda m, x: scaled_loss(m, x, getattr(sys.modules[__name__], "SCA" + "LE")),
        imports,
        swallows_errors,
    ],
)
def test_a_loss_that_can_read_what_cannot_be_watched_is_not_replayed(loss, tries):
    model, x = network(), randn(5, 4)
    with warnings.catch_warnings(action="error"):
        engine = warmed_up(model, loss, x)
        assert_equals_loop(engine, model, loss, x)
    assert not any(tries)


@pytest.mark.parametrize("log", [[], {"calls": 0}, torch.zeros(())], ids=["list", "dict", "tensor"])
def test_a_loss_that_keeps_a_log_writes_it_once_for_each_pass(log, tries):
    def loss(model, x):
        if isinstance(log, list):
            log.append(1)
        elif isinstance(log, dict):
            log["calls"] += 1
        else:
            log.data.add_(1)
        return uneven_loss(model, x)

    def count():
        return len(log) if isinstance(log, list) else log["calls"] if isinstance(log, dict) else int(log)

    x = randn(5, 4)
    engine = warmed_up(network(), loss, x)
    before = count()
    for _ in range(6):
        engine(x)
    assert count() == before + 6
    assert not any(tries)


def test_a_batch_of_the_users_own_class_is_not_replayed(tries):
    batch = namedtuple("Batch", "x")(randn(5, 4))
    warmed_up(network(), lambda m, batch: uneven_loss(m, batch.x), batch)
    assert set(tries) == {False}


def test_a_bad_index_is_still_an_error(tries):
    model, x = nn.Embedding(5, 3), torch.randint(5, (4, 2))
    engine = warmed_up(model, uneven_loss, x)
    x[2, 1] = 5
    with pytest.raises(IndexError), warnings.catch_warnings(action="ignore"):
        engine(x)


def test_a_model_that_writes_to_its_attributes_is_replayed_and_left_as_it_was(tries):
    def forward(self, x):
        self.last = self.layer(x)
        return self.last

    model, x = Model(forward, layer=nn.Linear(4, 3)), randn(5, 4)
    warmed_up(model, uneven_loss, x)
    assert tries[-1]
    assert not hasattr(model, "last")


def test_a_loss_that_changes_at_every_step_is_recorded_only_a_few_times(tries, monkeypatch):
    settings = Settings()
    x = randn(5, 4)
    engine = hg.ClippedGradient(network(), lambda m, x: scaled_loss(m, x, settings.scale), clip=1)
    for step in range(64):
        settings.scale = 1.0 + step
        engine(x)
    assert 1 <= sum(tries) <= 6


def test_a_run_replays_most_of_its_steps_without_importing_a_compiler():
    code = """
import sys, torch, hushgrad as hg
from hushgrad.gradients.passes import Passes
engine = hg.ClippedGradient(torch.nn.Linear(4, 1), lambda model, x: model(x)[:, 0].sin(), clip=1)
for _ in range(30):
    engine(torch.randn(8, 4))
Passes.vectorized = Passes.sequential = None
engine(torch.randn(8, 4))
assert not {"torch._dynamo", "sympy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_batch_that_runs_out_of_memory_halfway_runs_again_with_no_pass_replayed(tries, monkeypatch):
    model = network()
    engine = warmed_up(model, uneven_loss, randn(2, 4), microbatch_size=2)
    call, calls = recording.Program.__call__, itertools.count()

    def fails_second(*arguments):
        if next(calls) == 1:
            raise torch.OutOfMemoryError
        return call(*arguments)

    monkeypatch.setattr(recording.Program, "__call__", fails_second)
    tries.clear()
    assert_equals_loop(engine, model, uneven_loss, randn(6, 4))
    assert tries == [True, False, False, False]
