"""Contract rule 2 outside the model: globals, closures, class attributes, datasets and modules that the loss calls."""

import functools
import itertools
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference import Model, assert_matches_loop, assert_unchanged, engine_sum, snapshot, uneven_loss
from torch import nn, randn
from torch.utils.data import Subset

import hushgrad as hg
from hushgrad.data import Population, refuse_stateful_clients

pytestmark = pytest.mark.filterwarnings("ignore::hushgrad.SlowPathWarning", "ignore::hushgrad.UtilityWarning")

PEAK = 1.0
GENERATOR = np.random.default_rng(0)


def global_peak(x):
    global PEAK
    PEAK = max(PEAK, x.abs().max().item())
    return x / PEAK


def closure_peak():
    peak = 100.0  # No ordinary record reaches it.

    def scale(x):
        nonlocal peak
        peak = max(peak, x.max().item())
        return x / peak

    return scale


def class_peak():
    class Scale:
        def __call__(self, x):
            Scale.peak = max(getattr(Scale, "peak", 0), x.abs().max().item())
            return x / Scale.peak

    return Scale()


def running_mean():
    state = types.SimpleNamespace(inner={"mean": np.zeros(3, np.float32)})

    def centre(x):
        state.inner["mean"] += 0.01 * (x.reshape(-1, 3)[0].numpy() - state.inner["mean"])
        return x - torch.tensor(state.inner["mean"])

    return centre


def first_seen():
    def scale(x, seen=[]):  # noqa: B006
        if not seen:
            seen.append(x.abs().max().item())
        return x / seen[0]

    return scale


def iterator():
    count = itertools.count(1)
    return lambda x: x * next(count)


def rare_draw():
    generator = random.Random(0)
    return lambda x: -x if generator.random() < 1e-6 else x


def torch_generator():
    generator = torch.Generator().manual_seed(0)
    return lambda x: x + torch.randn(3, generator=generator)


def state_behind_fresh_randomness():
    scale = closure_peak()
    return lambda x: scale(1000 * x.abs()) + np.random.default_rng().normal()


def mixup_with_earlier_examples():
    seen = []

    def mix(x):
        seen.append(x.detach().clone())
        return x + sum(seen) * np.random.default_rng().uniform()

    return mix


STATEFUL = {
    "earlier examples behind fresh randomness": mixup_with_earlier_examples,
    "global": lambda: global_peak,
    "class attribute": class_peak,
    "array in an object": running_mean,
    "first example seen": first_seen,
    "iterator": iterator,
    "global generator": lambda: lambda x: x + GENERATOR.normal(),
    "rarely effective generator": rare_draw,
    "torch generator": torch_generator,
    "state behind fresh randomness": state_behind_fresh_randomness,
}


def cached():
    cache = {}
    return lambda x: x + cache.setdefault(x.shape, torch.ones(3))


def lazily_made_generator():
    generator = None

    def augment(x):
        nonlocal generator
        generator = generator or np.random.default_rng()
        return x + generator.normal()

    return augment


def counted():
    calls = [0]

    def count(x):
        calls[0] += 1
        return x

    return count


HONEST = {
    "dropout": lambda: F.dropout,
    "NumPy": lambda: lambda x: x + np.random.normal(),
    "random": lambda: lambda x, draw=random.random: x + draw(),
    "a fresh generator for each call": lambda: lambda x: x + np.random.default_rng().normal(),
    "a fresh Random for each call": lambda: lambda x: x + random.Random().random(),
    "a generator seeded by the system": lambda: functools.partial(lambda g, x: x + g.normal(), np.random.default_rng()),
    "a generator made at its first use": lazily_made_generator,
    "cache": cached,
    "counter": counted,
}


class Transforming:
    def __init__(self, x, transform):
        self.x = x
        self.transform = transform

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.transform(self.x[index])


def loss_with(transform):
    return lambda model, x: model(transform(x)).sin().sum(1)


def central(model, data, loss):
    return hg.PrivateTraining(model, torch.optim.SGD(model.parameters(), lr=1), data, loss, noise_multiplier=1, steps=1)


def federated(protect, trust):
    def make(model, data, loss):
        return hg.FederatedTraining(model, [data] * 3, loss, protect=protect, trust=trust, noise_multiplier=1, rounds=1)

    return make


def evaluation(model, data, loss):
    return hg.evaluate(model, data, epsilon=1, metrics={"loss": hg.Metric(loss, low=-2, high=2)})


INTERFACES = {
    "central": central,
    "clients": federated("client", "central"),
    "silos": federated("record", "local"),
    "evaluate": evaluation,
}


@pytest.mark.parametrize("kind", [*STATEFUL, "closure"])
def test_a_loss_that_carries_state_is_refused_every_time(kind):
    loss = loss_with(STATEFUL.get(kind, closure_peak)())
    for _ in range(2):
        with pytest.raises(hg.ModelError, match=r"outside the model|random generator"):
            engine_sum(nn.Linear(3, 2), loss, randn(4, 3))
    assert PEAK == 1


@pytest.mark.parametrize("kind", STATEFUL)
def test_a_dataset_that_carries_state_is_refused(kind):
    x = randn(40, 3)
    x[0] *= 100
    with pytest.raises(hg.DataError, match="dataset"):
        Population(Subset(Transforming(x, STATEFUL[kind]()), range(30)))
    assert PEAK == 1


@pytest.mark.parametrize("interface", INTERFACES)
def test_every_interface_refuses_before_it_starts(interface):
    with pytest.raises(hg.ModelError, match="outside the model"):
        INTERFACES[interface](nn.Linear(3, 2), randn(20, 3), loss_with(closure_peak()))
    with pytest.raises(hg.DataError, match="read before it"):
        INTERFACES[interface](nn.Linear(3, 2), Transforming(randn(20, 3), running_mean()), loss_with(torch.tanh))
    backbone = nn.BatchNorm1d(3)
    with pytest.raises(hg.ModelError, match=r"BatchNorm1d.*outside the model"):
        INTERFACES[interface](nn.Linear(3, 2), randn(20, 3), loss_with(backbone))
    assert backbone.num_batches_tracked == 0


def test_state_that_shows_only_in_the_gradient_is_refused():
    model = nn.Linear(3, 2)
    nn.init.zeros_(model.weight)
    with pytest.raises(hg.ModelError, match="outside the model"):
        engine_sum(model, loss_with(closure_peak()), randn(4, 3))


def test_state_behind_a_metric_that_is_only_right_or_wrong_is_refused():
    scale = closure_peak()
    model = nn.Linear(3, 2, bias=False)
    with pytest.raises(hg.ModelError, match="outside the model"):
        hg.evaluate(model, randn(20, 3), epsilon=1, metrics={"first": lambda model, x: model(scale(x)).argmax(1)})


def test_state_is_found_although_the_loss_ignores_the_made_up_label():
    scale = closure_peak()

    def loss(model, batch):
        return (scale(batch[0]) @ model.weight[0]) * (batch[1] == 0)

    with pytest.raises(hg.ModelError, match="outside the model"):
        engine_sum(nn.Linear(3, 1), loss, (randn(4, 3), torch.zeros(4, dtype=torch.int64)))


def test_state_is_found_although_the_loss_rejects_extreme_labels():
    scale = closure_peak()

    def loss(model, batch):
        labels = F.one_hot(batch[1].long(), 2)
        return (model(scale(batch[0])) * labels).sum(1)

    with pytest.raises(hg.ModelError, match="outside the model"):
        engine_sum(nn.Linear(3, 2), loss, (randn(4, 3), torch.ones(4)))


@pytest.mark.parametrize("kind", HONEST)
def test_honest_code_is_accepted_in_a_loss_and_in_a_dataset(kind):
    data = Transforming(randn(20, 3), HONEST[kind]())
    assert central(nn.Linear(3, 2), data, loss_with(HONEST[kind]())).fit(progress=False).finished


def test_made_up_examples_leave_nothing_in_a_cache_or_a_log():
    features = {}
    table = torch.zeros(200, 3)
    largest = 0.0

    def loss(model, batch):
        nonlocal largest
        x, key = batch[0], int(batch[1])
        largest = max(largest, x.abs().max().item())
        table[key] = features.setdefault(key, x.clone())[0]
        return model(features[key]).sin().sum(1)

    x = randn(3, 3)
    engine = hg.ClippedGradient(nn.Linear(3, 2), loss, clip=1)
    engine.fallback = "so that the log holds plain tensors"
    engine((x, torch.arange(3)))
    assert largest == x.abs().max()
    assert torch.equal(torch.cat([features[key] for key in sorted(features)]), x)
    assert torch.equal(table, F.pad(x, (0, 0, 0, 197)))


def test_a_generator_that_a_dataset_replaces_between_steps_is_still_seeded():
    data = Transforming(randn(4, 3), torch.tanh)
    data.generator = np.random.default_rng(0)
    records = Population(data).records
    data.generator = np.random.default_rng(1)
    assert data.generator in records.generators()


def writes_to_buffer(when):
    def forward(self, x):
        if when(x):
            self.seen.add_(x.detach()[0])
        return x + self.seen

    module = Model(forward)
    module.register_buffer("seen", torch.zeros(3))
    return module


def hidden(module):
    """The search for modules cannot look inside an iterator, so this one is known only by being called."""
    held = itertools.repeat(module)
    return lambda x: next(held)(x)


HELD = {"closure": lambda module: module, "hidden": hidden}


@pytest.mark.parametrize("held", HELD)
def test_a_called_module_that_always_writes_is_refused_and_restored(held):
    module = writes_to_buffer(lambda x: True)
    with pytest.raises(hg.ModelError, match=r"changes its buffer.*seen"):
        engine_sum(nn.Linear(3, 2), loss_with(HELD[held](module)), randn(4, 3))
    assert not module.seen.any()


@pytest.mark.parametrize("held", HELD)
def test_a_rare_write_to_a_called_module_is_undone(held):
    module = writes_to_buffer(lambda x: x.max() > 50)
    model, loss, x = nn.Linear(3, 2), loss_with(HELD[held](module)), randn(6, 3)
    without = engine_sum(model, loss, x[[0, 2, 3, 4, 5]])
    x[1, 0] = 100
    assert (engine_sum(model, loss, x) - without).norm() <= 1 + 1e-4
    assert not module.seen.any()


def test_batch_norm_that_is_run_by_its_forward_method_is_refused():
    backbone = nn.BatchNorm1d(3)
    before = snapshot(backbone)
    with pytest.raises(hg.ModelError, match="running_mean"):
        engine_sum(nn.Linear(3, 2), lambda model, x: uneven_loss(model, backbone.forward(x)), randn(4, 3, 3))
    assert_unchanged(backbone, before)


def test_a_backbone_in_eval_mode_runs_batched_until_it_is_switched_to_training():
    backbone = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval().requires_grad_(False)
    engine = assert_matches_loop(nn.Linear(3, 2), loss_with(backbone), randn(6, 3))
    backbone.train()
    with pytest.raises(hg.ModelError, match="eval mode"):
        engine(randn(6, 3))


def test_a_loss_that_keeps_its_values_in_a_list_can_train_again():
    kept = []

    def loss(model, x):
        losses = model(x).sin().sum(1)
        kept.append(losses.detach())
        return losses

    for _ in range(2):
        assert central(nn.Linear(3, 2), randn(20, 3), loss).fit(progress=False).finished


def test_a_count_of_the_calls_that_matters_only_after_a_warm_up_is_refused():
    calls = 0

    def loss(model, x):
        nonlocal calls
        calls += 1
        return model(x).sin().sum(1) * (1 if calls < 500 else -1)

    with pytest.raises(hg.ModelError, match="outside the model"):
        engine_sum(nn.Linear(3, 2), loss, randn(4, 3))
    assert calls == 0


def test_a_count_of_the_calls_that_changes_nothing_is_accepted_and_put_back():
    progress = types.SimpleNamespace(calls=0)

    def loss(model, x):
        progress.calls += 1
        return model(x).sin().sum(1)

    engine_sum(nn.Linear(3, 2), loss, randn(4, 3), microbatch_size=4)
    assert progress.calls == 1


def test_a_loss_that_remembers_the_longest_sequence_is_refused():
    longest = 0

    def loss(model, tokens):
        nonlocal longest
        longest = max(longest, tokens.shape[1])
        return model(tokens).sum((1, 2)) / longest

    with pytest.raises(hg.ModelError, match="outside the model"):
        engine_sum(nn.Embedding(9, 2), loss, torch.randint(9, (4, 5)))


def test_a_backbone_that_a_dataset_runs_must_be_in_eval_mode():
    backbone = nn.Sequential(nn.BatchNorm1d(3))
    before = snapshot(backbone)
    data = Transforming(randn(20, 3, 4), lambda x: backbone(x[None])[0].detach())
    with pytest.raises(hg.DataError, match=r"running_mean.*eval mode"):
        Population(data)
    assert_unchanged(backbone, before)
    backbone.eval()
    assert len(Population(data)) == 20


@pytest.mark.parametrize("kind", STATEFUL)
def test_a_sequence_of_clients_that_carries_state_is_refused(kind):
    x = randn(5, 4, 3)
    x[0] *= 100
    with pytest.raises(hg.DataError, match="sequence of clients"):
        refuse_stateful_clients(Transforming(x, STATEFUL[kind]()))
    assert PEAK == 1


def test_state_in_a_transform_that_clients_share_is_refused_although_each_has_one_record():
    transform = class_peak()
    with pytest.raises(hg.DataError, match="transform that they share"):
        refuse_stateful_clients([Transforming(randn(1, 3), transform) for _ in range(5)])


@pytest.mark.parametrize("kind", HONEST)
def test_honest_code_is_accepted_in_a_sequence_of_clients(kind):
    refuse_stateful_clients(Transforming(randn(5, 4, 3), HONEST[kind]()))
    refuse_stateful_clients([Transforming(randn(4, 3), HONEST[kind]()) for _ in range(5)])
