"""Local training against an independent loop: a deep copy of the model and a torch optimizer for each client."""

import copy
import random
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import workloads
from measuring import peak_bytes
from reference import Model, assert_near, assert_unchanged, clipped_sum, rows, snapshot
from torch import nn
from torch.optim import SGD, Adam
from torch.utils.checkpoint import checkpoint
from torch.utils.data import Subset, TensorDataset

import hushgrad as hg
from hushgrad.federated.local import CohortTrainer, LocalTraining, clients, trainer, updates, weights
from hushgrad.federated.local.weights import WeightDecayed
from hushgrad.gradients import GradientSum
from hushgrad.gradients.bounds import as_policy
from hushgrad.gradients.clipping import Block
from hushgrad.gradients.factors import Dense, EmbeddingRows, Outer
from hushgrad.randomness import Keystream

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")

PLAIN = partial(SGD, lr=0.05)
HEAVY = partial(SGD, lr=0.05, momentum=0.8, weight_decay=0.3)
EPOCHS = LocalTraining(epochs=2, batch_size=3)
SIZES = [7, 3, 0, 5, 7, 1, 8, 4]
WIDE = 64
MIN_FACTORED_ELEMENTS = weights._MIN_FACTORED_ELEMENTS


@pytest.fixture(autouse=True)
def small_matrices_are_factored(monkeypatch):
    monkeypatch.setattr(weights, "_MIN_FACTORED_ELEMENTS", 0)


class BySize:
    """A stream that shuffles all clients of one size alike, wherever they stand in the cohort."""

    def read(self, count, dtype=np.uint8):
        return np.random.default_rng(count).integers(0, 256, count * np.dtype(dtype).itemsize, np.uint8).view(dtype)


def sines(model, x):
    output = model(x).reshape(len(x), -1)
    return (output + torch.arange(output.shape[1])).sin().mean(1)


def size_of(data):
    return len(data[0] if isinstance(data, tuple) else data)


def by_loop(model, loss, cohort, optimizer, local):
    found, losses = [], []
    for data in cohort:
        own = copy.deepcopy(model)
        stepper = optimizer([p for p in own.parameters() if p.requires_grad])
        order, total = torch.from_numpy(local.order(size_of(data), BySize())), 0.0
        for start, size, _ in local.minibatches(size_of(data)):
            stepper.zero_grad()
            chosen = order[start : start + size]
            if isinstance(data, list):
                value = torch.cat([loss(own, data[index][None]) for index in chosen]).mean()
            else:
                value = loss(own, rows(data, chosen)).mean()
            value.backward()
            stepper.step()
            total += value.item() * size / len(order)
        pairs = zip(model.parameters(), own.parameters(), strict=True)
        found.append(torch.cat([(a.double() - b.double()).detach().flatten() for a, b in pairs if a.requires_grad]))
        losses.append(total)
    return torch.stack(found), torch.tensor(losses, dtype=torch.float64)


def in_order(chunks, field=lambda chunk: chunk.dense()):
    positions = torch.cat([chunk.positions for chunk in chunks])
    assert sorted(positions.tolist()) == list(range(len(positions)))
    return torch.cat([field(chunk) for chunk in chunks])[positions.argsort()].double()


def dense(model, loss, cohort, optimizer=PLAIN, local=EPOCHS, stream=None):
    return in_order(list(CohortTrainer(model, loss, optimizer, local).updates(cohort, stream or BySize())))


def summed(training, chunks, clip, direction=None):
    parameters = training.parameters()
    total = GradientSum(parameters, as_policy(clip).bound(parameters), direction)
    for chunk in chunks:
        total.add(chunk.blocks, chunk.losses, chunk.positions)
    return total


def assert_matches_loop(model, loss, cohort, optimizer=PLAIN, local=EPOCHS, *, falls_back=False, tolerance=2e-4):
    expected, losses = by_loop(model, loss, cohort, optimizer, local)
    before, training = snapshot(model), CohortTrainer(model, loss, optimizer, local)
    norms = expected.norm(dim=1)
    clip, direction = norms[norms > 0].median().item(), torch.randn(expected.shape[1])
    with pytest.warns(hg.SlowPathWarning, match="one at a time") if falls_back else nullcontext():
        list(training.updates(cohort, BySize()))
    # The second round runs in the chunks that the first one learned.
    chunks = list(training.updates(iter(cohort), BySize()))
    # The loop rounds each update to the precision of the weights.
    rounding = 1e-7 * nn.utils.parameters_to_vector(model.parameters()).detach().double().norm()
    assert ((in_order(chunks) - expected).norm(dim=1) <= tolerance * norms + rounding).all()
    torch.testing.assert_close(in_order(chunks, lambda chunk: chunk.losses), losses, rtol=tolerance, atol=tolerance)
    assert in_order(chunks, lambda chunk: chunk.examples).tolist() == list(map(size_of, cohort))
    total = summed(training, chunks, clip, direction)
    assert_near(total.flat.double(), clipped_sum(expected, clip), tolerance)
    assert_near(total.norms.double(), norms, tolerance)
    assert_near(total.projections.double(), expected @ direction.double(), 10 * tolerance)
    assert_unchanged(model, before)
    assert (training.fallback is not None) == falls_back


def normal(*shape, sizes=SIZES):
    return [torch.randn(size, *shape) for size in sizes]


def tokens(high, length=3):
    # A few tokens in common, so that clients meet the rows that they changed.
    return [torch.randint(high, (6,))[torch.randint(6, (size, length))] for size in SIZES]


def mlp(*middle):
    return nn.Sequential(nn.Linear(WIDE, WIDE), *middle or [nn.Tanh()], nn.Linear(WIDE, 3))


def frozen(model, *names):
    for name in names:
        model.get_parameter(name).requires_grad_(False)
    return model


def tied():
    model = nn.Sequential(nn.Embedding(200, 8), nn.Tanh(), nn.Linear(8, 200))
    model[2].weight = model[0].weight
    return model


def wide(forward, **parts):
    return Model(forward, a=nn.Linear(WIDE, WIDE), **parts), normal(WIDE)


def sometimes(self, x):
    """Clients differ in which parameters they use, and how, from step to step."""
    if x[0, 0] > 0.5:
        return x @ self.a.weight
    return self.b(self.a(x)) if x[0, 1] > 0 else self.a(x)


def attend(self, x):
    return self.attention(x, x.flip(1), x.flip(1))[0]


def images(*middle):
    layers = nn.Conv2d(2, 4, 3, padding=1), *middle, nn.Conv2d(4, 6, 2, 2, groups=2, bias=False), nn.Flatten()
    return nn.Sequential(*layers), normal(2, 6, 6)


CASES = {
    "mlp": lambda: (mlp(), normal(WIDE)),
    "in place": lambda: (mlp(nn.ELU(inplace=True)), normal(WIDE)),
    "float64": lambda: (mlp().double(), [x.double() for x in normal(WIDE)]),
    "tokens": lambda: (nn.Linear(128, 128, bias=False), normal(2, 128)),
    "frozen": lambda: (frozen(mlp(), "0.bias", "2.weight"), normal(WIDE)),
    "used twice": lambda: (Model(lambda s, x: s.a(s.a(x).tanh()), a=nn.Linear(128, 128)), normal(128)),
    "transposed": lambda: wide(lambda s, x: x @ s.a.weight.T + s.a.bias),
    "penalty": lambda: wide(lambda s, x: s.a(x) + s.a.weight.square().sum()),
    "detached": lambda: wide(lambda s, x: s.a(x) * s.a.bias.detach().mul(30)),
    "read": lambda: (
        Model(lambda s, x: x * s.k * (10 * s.k.item()), k=torch.tensor(0.5)),
        normal(2, sizes=[4, 3, 5]),
    ),
    "unused": lambda: wide(lambda s, x: s.a(x), b=nn.Linear(2, 2)),
    "branches": lambda: wide(sometimes, b=nn.Linear(WIDE, 2)),
    "mixes its batch": lambda: wide(lambda s, x: s.a(x + x.mean(0)).cumsum(0)),
    "layer norm": lambda: (mlp(nn.LayerNorm(WIDE), nn.PReLU()), normal(WIDE)),
    "weight norm": lambda: (nn.utils.parametrizations.weight_norm(nn.Linear(5, 4)), normal(5)),
    "convolution": lambda: images(nn.Tanh(), nn.MaxPool2d(2, 1)),
    "group norm": lambda: images(nn.GroupNorm(2, 4)),
    "fixed batch norm": lambda: images(nn.BatchNorm2d(4).eval()),
    "transposed convolution": lambda: (nn.ConvTranspose1d(2, 3, 3, 2, output_padding=1), normal(2, 4)),
    "large table": lambda: (nn.Sequential(nn.Embedding(200, 4), nn.Linear(4, 2)), tokens(200)),
    "small table": lambda: (nn.Embedding(4, 4, padding_idx=0), tokens(4)),
    "padded table": lambda: (nn.Embedding(200, 4, padding_idx=1), tokens(3)),
    "bag": lambda: (nn.EmbeddingBag(200, 4), tokens(200)),
    "tied": lambda: (tied(), tokens(200)),
    "attention": lambda: (Model(attend, attention=nn.MultiheadAttention(8, 2, batch_first=True)), normal(3, 8)),
    "encoder": lambda: (nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True), normal(3, 8)),
}


@pytest.mark.parametrize("optimizer", [PLAIN, HEAVY], ids=["plain", "heavy"])
@pytest.mark.parametrize("case", CASES)
def test_model_trained_together_equals_the_loop(case, optimizer, monkeypatch):
    monkeypatch.setattr(trainer, "train_sequentially", None)
    model, cohort = CASES[case]()
    assert_matches_loop(model, sines, cohort, optimizer)


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_workload_equals_the_loop(name):
    model, (x, y) = workloads.WORKLOADS[name]()
    cohort = list(zip(x[:100].split(20), y[:100].split(20), strict=True))
    assert_matches_loop(model, workloads.per_example_loss, cohort, PLAIN, LocalTraining(steps=2, batch_size=10))


def scheduled(parameters):
    optimizer = SGD(parameters, lr=0.1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.register_step_post_hook(lambda *_: schedule.step())
    return optimizer


class Signed(SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data - 0.01 * parameter.grad.tanh()


OPTIMIZERS = {
    "momentum": partial(SGD, lr=0.05, momentum=0.9),
    "nesterov": partial(SGD, lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.1),
    "decay": partial(SGD, lr=0.05, weight_decay=0.1),
    "groups": lambda p: SGD([{"params": p[:1], "momentum": 0.5}, {"params": p[1:], "lr": 0.3}], lr=0.05),
    "dampening": partial(SGD, lr=0.05, momentum=0.9, dampening=0.5),
    "maximize": partial(SGD, lr=0.05, maximize=True),
    "adam": partial(Adam, lr=0.01, eps=1e-3),
    "scheduled": scheduled,
    "subclass": Signed,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_equals_the_loop(name):
    assert_matches_loop(mlp(), sines, normal(WIDE), OPTIMIZERS[name])


@pytest.mark.parametrize(
    "settings", [{}, {"epochs": 3}, {"steps": 1, "batch_size": 4}, {"steps": 5, "batch_size": 4}, {"batch_size": 6}]
)
def test_unequal_clients_equal_the_loop(settings):
    sizes = [*np.random.default_rng(0).geometric(1 / 12, 20).tolist(), 0, 70, 150]
    assert_matches_loop(mlp(), sines, normal(WIDE, sizes=sizes), HEAVY, LocalTraining(**settings))


def test_ragged_records_equal_the_loop():
    model = Model(lambda s, x: s.a(x).mean(1), a=nn.Linear(4, 3))
    cohort = [[torch.randn(length, 4) for length in lengths] for lengths in ([1, 2, 2, 5, 1], [2, 2], [], [3] * 4)]
    assert_matches_loop(model, sines, cohort, HEAVY)


def test_every_form_of_data_gives_the_same_update():
    model, x, y = mlp(), torch.randn(5, WIDE), torch.randint(3, (5,))
    table = TensorDataset(torch.cat([x, x + 1]), y.repeat(2))
    forms = [(x, y), (x.numpy(), y.numpy()), Subset(table, range(5)), list(zip(x, y.tolist(), strict=True))]
    found = dense(model, workloads.per_example_loss, forms)
    named = [{"x": x, "y": y, "note": list("abcde")}]
    scalar = dense(model, lambda model, batch: F.cross_entropy(model(batch["x"]), batch["y"]), named)
    torch.testing.assert_close(found, scalar.expand_as(found), rtol=1e-4, atol=1e-7)


def test_clients_too_large_to_hold_are_read_step_by_step(monkeypatch):
    monkeypatch.setattr(clients, "WINDOW_BYTES", 10 * 4 * WIDE)
    cohort = normal(WIDE)
    assert_matches_loop(mlp(), sines, [*cohort, list(torch.randn(9, WIDE))])


def hooked():
    model = mlp()
    model[0].weight.register_hook(lambda gradient: gradient)
    return model, normal(WIDE)


UNBATCHABLE = {
    "recurrent": lambda: (Model(lambda s, x: s.lstm(x)[0], lstm=nn.LSTM(3, 4, batch_first=True)), normal(2, 3)),
    "checkpointed": lambda: wide(lambda s, x: checkpoint(s.b, s.a(x), use_reentrant=False), b=mlp()),
    "numpy": lambda: wide(lambda s, x: s.a(torch.from_numpy(np.sort(x.numpy())))),
    "autocast": lambda: wide(lambda s, x: torch.autocast("cpu", cache_enabled=False)(s.a)(x).float()),
    "hooked": hooked,
}


@pytest.mark.parametrize("case", UNBATCHABLE)
def test_model_that_cannot_be_batched_warns_and_equals_the_loop(case):
    model, cohort = UNBATCHABLE[case]()
    assert_matches_loop(model, sines, cohort, falls_back=True)


def test_half_precision_weights_equal_the_loop():
    assert_matches_loop(mlp().bfloat16(), sines, [x.bfloat16() for x in normal(WIDE)], partial(SGD, lr=2.0))


def test_one_full_step_is_the_rate_times_the_mean_gradient():
    model, cohort = mlp(), normal(WIDE, sizes=[1, 6, 6, 90])
    for x, update in zip(cohort, dense(model, sines, cohort, PLAIN, LocalTraining(steps=1)), strict=True):
        central = hg.ClippedGradient(model, sines, clip=1e9)(x).flat.double()
        assert_near(update, 0.05 * central / len(x))


@pytest.mark.parametrize(
    ("case", "optimizer", "name", "form"),
    [
        ("mlp", PLAIN, "0.weight", Outer),
        ("mlp", HEAVY, "0.weight", WeightDecayed),
        ("mlp", PLAIN, "2.weight", Dense),
        ("large table", PLAIN, "0.weight", EmbeddingRows),
    ],
)
def test_updates_stay_factored_where_that_is_smaller(case, optimizer, name, form):
    model, cohort = CASES[case]()
    chunks = CohortTrainer(model, sines, optimizer, EPOCHS).updates(cohort, BySize())
    assert {type(chunk.blocks[Block(name)]) for chunk in chunks if chunk.blocks} == {form}


@pytest.mark.parametrize(("width", "apart", "forms"), [(8, False, {Dense}), (256, True, {Outer, Dense})])
def test_clients_of_any_size_share_passes_unless_a_matrix_is_worth_factoring(width, apart, forms, monkeypatch):
    monkeypatch.setattr(weights, "_MIN_FACTORED_ELEMENTS", MIN_FACTORED_ELEMENTS)
    model, cohort = nn.Linear(width, width), normal(width, sizes=[2, 600, 600, 600])
    local = LocalTraining(batch_size=600)
    chunks = list(CohortTrainer(model, sines, PLAIN, local).updates(cohort, BySize()))
    assert ([2] in [chunk.examples.tolist() for chunk in chunks]) == apart
    assert {type(chunk.blocks[Block("weight")]) for chunk in chunks} == forms
    assert_near(in_order(chunks), by_loop(model, sines, cohort, PLAIN, local)[0])


def test_only_what_the_optimizer_holds_is_trained():
    model, cohort = mlp(), normal(WIDE)
    training = CohortTrainer(model, sines, lambda _: PLAIN(model[2].parameters()), EPOCHS)
    assert list(training.parameters()) == ["2.weight", "2.bias"]
    expected, _ = by_loop(frozen(copy.deepcopy(model), "0.weight", "0.bias"), sines, cohort, PLAIN, EPOCHS)
    assert_near(in_order(list(training.updates(cohort, BySize()))), expected)


def test_updates_outlive_a_step_of_the_server():
    model = mlp()
    chunks = list(CohortTrainer(model, sines, HEAVY, EPOCHS).updates(normal(WIDE), BySize()))
    before = in_order(chunks)
    nn.init.zeros_(model[0].weight)
    assert torch.equal(in_order(chunks), before)


# Isolation


def remembers(self, x):
    self.seen.append(len(x))
    return self.a(x) * len(self.seen)


def remembers_values(self, x):
    self.peak = max(self.peak, x.abs().max().item())
    return self.a(x / self.peak)


def writes_rarely(self, x):
    if x.abs().max() > 100:
        self.shift.add_(1)
        self.a.bias.data.add_(1)
    return self.a(x) + self.shift


def with_buffer():
    model, cohort = wide(writes_rarely)
    model.register_buffer("shift", torch.zeros(1))
    return model, cohort


ISOLATED = {
    **{name: CASES[name] for name in ("mlp", "mixes its batch", "convolution", "group norm", "attention", "branches")},
    "counts its calls": lambda: wide(remembers, seen=[]),
    "keeps a maximum": lambda: wide(remembers_values, peak=1.0),
    "writes a buffer": with_buffer,
}


@pytest.mark.filterwarnings("ignore::hushgrad.errors.SlowPathWarning")
@pytest.mark.parametrize("optimizer", [HEAVY, OPTIMIZERS["adam"]], ids=["sgd", "adam"])
@pytest.mark.parametrize("case", ISOLATED)
def test_one_more_client_changes_no_other_and_moves_the_sum_by_the_bound(case, optimizer):
    model, cohort = ISOLATED[case]()
    before, training = snapshot(model), CohortTrainer(model, sines, optimizer, EPOCHS)
    without = list(training.updates(cohort, BySize()))
    clip = in_order(without).norm(dim=1).median().item()
    for value in (torch.nan, torch.inf, 1e18, 1e3):
        extra = torch.cat([cohort[0], cohort[5]]) * value
        chunks = list(training.updates([extra, *cohort], BySize()))
        assert_near(in_order(chunks)[1:], in_order(without), 1e-5)
        moved = summed(training, chunks, clip).flat - summed(training, without, clip).flat
        assert moved.norm() <= clip * (1 + 1e-4)
    assert_unchanged(model, before)
    assert getattr(model, "seen", []) == []
    assert getattr(model, "peak", 1.0) == 1.0


@pytest.mark.parametrize("decay", [0.0, 1.0])
def test_terms_that_cancel_are_measured_by_what_is_left(decay):
    """Two examples cancel each other, and under decay a third cancels what that takes from the weights."""
    model, x = nn.Linear(WIDE, WIDE, bias=False), torch.randn(WIDE)
    model.weight.data = 1e4 * x.expand(WIDE, -1).clone() * decay
    cohort = [torch.stack([1e4 * x, -1e4 * x + 1, -3e4 * decay * x]), torch.randn(3, WIDE)]
    optimizer = partial(SGD, lr=1.0, weight_decay=decay)
    training = CohortTrainer(model, lambda model, x: model(x).sum(1), optimizer, LocalTraining())
    chunks = list(training.updates(cohort[:1], BySize()))
    assert not isinstance(chunks[0].blocks[Block("weight")], Dense)
    assert summed(training, chunks, 0.01).flat.norm().item() == pytest.approx(0.01, rel=1e-4)


def test_a_token_past_the_table_is_an_error_and_reads_no_other_client():
    cohort = [torch.tensor([[1], [4]]), torch.tensor([[0], [1]])]
    with pytest.warns(hg.SlowPathWarning), pytest.raises(IndexError):
        dense(nn.Embedding(4, 2), sines, cohort[::-1], local=LocalTraining(batch_size=1))


def test_clients_that_share_a_buffer_keep_their_own_data():
    model, cohort, buffer = mlp(), normal(WIDE, sizes=[4] * 5), torch.empty(4, WIDE)
    assert torch.equal(dense(model, sines, (buffer.copy_(x) for x in cohort)), dense(model, sines, cohort))


class Noisy:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return torch.full((WIDE,), self.generator.random())


DRAWS = {
    "dropout": lambda: (mlp(nn.Dropout(0.5)), lambda: torch.ones(1, WIDE)),
    "random": lambda: (wide(lambda s, x: s.a(x * random.random()))[0], lambda: torch.ones(1, WIDE)),
    "loading": lambda: (mlp(), lambda: torch.rand(1, WIDE)),
    "dataset": lambda: (mlp(), Noisy),
}


@pytest.mark.filterwarnings("ignore::hushgrad.errors.SlowPathWarning")
@pytest.mark.parametrize("case", DRAWS)
def test_draws_come_from_the_stream_alone_and_differ_between_clients(case):
    model, load = DRAWS[case]()

    def train(stream, seed):
        torch.manual_seed(seed)
        random.seed(seed)
        states = torch.get_rng_state().tolist(), random.getstate()
        found = dense(model, sines, (load() for _ in range(3)), stream=stream)
        assert states == (torch.get_rng_state().tolist(), random.getstate())
        return found

    first = train(Keystream(1), 0)
    assert len(first.unique(dim=0)) == 3
    assert torch.equal(first, train(Keystream(1), 1))
    assert not torch.equal(first, train(Keystream(2), 0))


def test_a_random_branch_sends_clients_apart_even_when_they_agree():
    model, cohort = wide(lambda s, x: s.a(x) if torch.rand(()) < 2 else x)
    assert_matches_loop(model, sines, cohort, falls_back=True)


@pytest.mark.parametrize("optimizer", [PLAIN, Adam])
def test_gradients_and_memory_of_the_model_are_left_as_they_were(optimizer):
    model = mlp()
    gradient = model[0].weight.grad = torch.ones(WIDE, WIDE)
    places = [parameter.data_ptr() for parameter in model.parameters()]
    with torch.no_grad():
        for _ in CohortTrainer(model, sines, optimizer, EPOCHS).updates(normal(WIDE), Keystream()):
            assert not torch.is_grad_enabled()
            assert [parameter.data_ptr() for parameter in model.parameters()] == places
    assert model[0].weight.grad is gradient
    assert gradient.eq(1).all()
    assert model[0].bias.grad is None


# Memory


@pytest.mark.parametrize("optimizer", [PLAIN, OPTIMIZERS["maximize"]], ids=["together", "alone"])
def test_memory_does_not_grow_with_the_cohort(optimizer, monkeypatch):
    for module, name in ((clients, "WINDOW_BYTES"), (trainer, "CHUNK_BYTES"), (updates, "CHUNK_BYTES")):
        monkeypatch.setattr(module, name, 1 << 17)
    training = CohortTrainer(mlp(), sines, optimizer, LocalTraining(steps=2, batch_size=16))

    def train(count):
        summed(training, training.updates((torch.randn(32, WIDE) for _ in range(count)), Keystream()), 1.0)

    train(20)
    assert peak_bytes(lambda: train(200)) < 1.2 * peak_bytes(lambda: train(50))


def test_split_gives_the_same_clients_in_parts_that_can_be_built(monkeypatch):
    training = CohortTrainer(mlp(), sines, HEAVY, EPOCHS)
    chunks = list(training.updates(normal(WIDE), BySize()))
    monkeypatch.setattr(updates, "CHUNK_BYTES", 40_000)
    parts = [part for chunk in chunks for part in chunk.split()]
    assert max(map(len, parts)) == 2 < max(map(len, chunks))
    torch.testing.assert_close(in_order(parts), in_order(chunks))


# Settings and refusals


def test_an_epoch_sees_every_example_once_in_a_new_order():
    local = LocalTraining(epochs=2, batch_size=8)
    first, second = local.order(21, Keystream(0)).reshape(2, 21).tolist()
    assert sorted(first) == sorted(second) == list(range(21))
    assert list(range(21)) != first != second
    assert [step[:2] for step in local.minibatches(21)] == [(0, 8), (8, 8), (16, 5), (21, 8), (29, 8), (37, 5)]


@pytest.mark.parametrize(("examples", "size"), [(3, 3), (11, 4), (100, 4)])
def test_steps_are_full_and_repeat_no_example_within_a_pass(examples, size):
    local = LocalTraining(steps=5, batch_size=4)
    order = local.order(examples, Keystream(0)).tolist()
    assert [step[:2] for step in local.minibatches(examples)] == [(step * size, size) for step in range(5)]
    assert len(order) == 5 * size
    length = examples // size * size
    assert all(len(set(part := order[at : at + length])) == len(part) for at in range(0, len(order), length))


@pytest.mark.parametrize("settings", [{"epochs": 1, "steps": 1}, {"epochs": 0}, {"steps": 1.5}, {"batch_size": True}])
def test_senseless_settings_are_refused(settings):
    with pytest.raises(hg.SettingError):
        LocalTraining(**settings)


def test_an_optimizer_that_is_not_made_afresh_is_refused():
    model = mlp()
    kept = Adam(model.parameters())
    for given, words in ((kept, "must make"), (lambda _: kept, "same optimizer"), (lambda _: None, "must return")):
        with pytest.raises(hg.SettingError, match=words):
            CohortTrainer(model, sines, given, EPOCHS)


def test_spectral_norm_is_refused_even_where_its_estimate_has_settled():
    with pytest.raises(hg.ModelError, match="spectral norm"):
        dense(nn.utils.parametrizations.spectral_norm(nn.Linear(1, 1)), sines, normal(1))


def always_writes():
    model = wide(lambda s, x: s.a(x) + s.count.add_(1))[0]
    model.register_buffer("count", torch.zeros(1))
    return model


@pytest.mark.parametrize("optimizer", [PLAIN, Adam])
@pytest.mark.parametrize(
    ("build", "loss", "words"),
    [
        (lambda: mlp(nn.BatchNorm1d(WIDE)), sines, "GroupNorm"),
        (always_writes, sines, "changes its buffer"),
        (mlp, lambda model, x: model(x), "one value per example"),
        (mlp, lambda model, x: torch.cdist(model(x), model(x)), "for a minibatch of"),
        (mlp, lambda model, x: 1.0, "floating-point tensor"),
        (mlp, lambda model, x: F.cross_entropy(model(x), x[:, :3].argmax(1), torch.ones(3)), 'reduction="none"'),
    ],
)
def test_what_central_training_refuses_is_refused(build, loss, words, optimizer):
    model = build()
    before = snapshot(model)
    with pytest.raises(hg.ModelError, match=words):
        dense(model, loss, normal(WIDE), optimizer)
    assert_unchanged(model, before)


@pytest.mark.filterwarnings("ignore::hushgrad.SlowPathWarning")
def test_a_client_that_sends_all_down_the_slow_path_does_not_change_how_tiny_updates_round():
    def loss(model, x):
        return sines(model, x[x[:, 0] < 50] if (x[:, 0] > 50).any() else x).mean()

    model, cohort, odd = nn.Linear(6, 6), list(torch.randn(5, 6, 6)), torch.randn(6, 6)
    odd[0, 0] = 99
    alone, beside = (dense(model, loss, [*first, *cohort], partial(SGD, lr=1e-7))[-5:] for first in ([], [odd]))
    assert_near(beside, alone)
