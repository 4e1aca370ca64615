"""Contract rules 6, 7 and 11, seen from the optimizer: what is drawn, added, divided by and charged."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from reference import Model, assert_unchanged, snapshot
from runs import classifier_run, gradients_seen, separable
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import hushgrad as hg

QUIET = 1e-9
pytestmark = pytest.mark.filterwarnings("ignore:The first examples all have zero gradient")


def test_the_optimizer_sees_the_clipped_sum_over_the_batch_size():
    data = torch.tensor([[30.0, 40.0], [0.0, 1.0], [0.0, 0.0], [-2.0, 0.0]])
    _, seen = gradients_seen(data, noise_multiplier=QUIET, clip=2, batch_size=4, steps=1)
    assert seen[0].tolist() == pytest.approx([(1.2 - 2) / 4, (1.6 + 1) / 4])


def test_batches_are_poisson_at_the_accounted_rate_and_the_divisor_is_fixed():
    run, seen = gradients_seen(torch.eye(40), noise_multiplier=QUIET, batch_size=10, steps=600, insecure_seed=0)
    joined = (seen * 10).round()
    torch.testing.assert_close(seen * 10, joined)
    assert set(joined.unique().tolist()) == {0, 1}
    (event,) = run.guarantee.events
    assert (event.sampling.rate, event.steps) == (0.25, len(seen))
    assert joined.mean(0).tolist() == pytest.approx([0.25] * 40, abs=0.07)
    assert joined.sum(1).var().item() == pytest.approx(40 * 0.25 * 0.75, rel=0.2)
    assert (joined[1:] * joined[:-1]).mean().item() == pytest.approx(0.25**2, rel=0.1)


def test_noise_has_the_accounted_size_and_is_fresh_at_every_step():
    run, seen = gradients_seen(torch.zeros(50, 20_000), epsilon=2, clip=3, batch_size=5, steps=4, microbatch_size=2)
    deviation = 3 * run.guarantee.events[0].noise.noise_multiplier / 5
    assert seen.std(1).tolist() == pytest.approx([deviation] * 4, rel=0.03)
    assert (seen.corrcoef() - torch.eye(4)).abs().max() < 0.045


def test_an_empty_batch_is_a_step_of_noise_alone_and_is_charged():
    model = nn.Linear(4, 2)
    records = [{"x": torch.randn(4)} for _ in range(1000)]
    run = classifier_run(model, None, records, lambda m, b: m(b["x"]).sum(1), batch_size=1, steps=30, insecure_seed=0)
    steps = [(step, model.weight.grad.clone()) for step in run]
    empty = [(step, gradient) for step, gradient in steps if step.internal["batch_size"] == 0]
    assert empty
    assert all(gradient.norm() > 0.5 for _, gradient in empty)
    assert len(steps) == run.guarantee.events[0].steps == 30


def test_a_layer_that_the_batch_skipped_still_gets_noise_and_a_frozen_one_none():
    model = Model(lambda s, x: s.a(x), a=nn.Linear(4, 2), skipped=nn.Linear(50, 50), frozen=nn.Linear(2, 2))
    model.frozen.weight.grad = torch.ones(2, 2)
    model.frozen.requires_grad_(False)
    before = snapshot(model.frozen)
    for _ in classifier_run(model):
        assert model.skipped.weight.grad.std().item() == pytest.approx(1 / 50, rel=0.1)
    assert_unchanged(model.frozen, before)


def test_half_precision_parameters_get_their_noise_in_float32():
    model = nn.Linear(5000, 1, bias=False).bfloat16()
    data = torch.zeros(10, 5000).bfloat16()
    classifier_run(model, None, data, lambda m, x: m(x)[:, 0], batch_size=10, steps=1).fit()
    assert model.weight.grad.dtype == torch.bfloat16
    assert model.weight.grad.float().std().item() == pytest.approx(0.1, rel=0.06)


def test_a_size_taken_from_the_data_is_called_public():
    guarantee = classifier_run().guarantee
    assert (guarantee.adjacency, guarantee.dataset_size) == ("zero-out", 200)
    assert "public" in str(guarantee)


def test_with_a_declared_size_the_guarantee_does_not_depend_on_the_true_one():
    settings = {
        "noise_multiplier": None,
        "epsilon": 1,
        "steps": None,
        "batch_size": None,
        "dataset_size": 3000,
    }
    runs = [classifier_run(data=separable(count), **settings) for count in (0, 7, 4000)]
    guarantees = [replace(run.guarantee, run_id=None) for run in runs]
    assert guarantees[0] == guarantees[1] == guarantees[2]
    assert guarantees[0].adjacency == "add-remove"


def test_a_declared_size_sets_the_rate_over_all_the_records():
    settings = {
        "noise_multiplier": QUIET,
        "batch_size": 10,
        "dataset_size": 20,
        "steps": 50,
        "insecure_seed": 0,
    }
    _, seen = gradients_seen(torch.eye(60), **settings)
    assert (seen * 10)[:, 20:].mean().item() == pytest.approx(0.5, abs=0.05)


def test_replacement_needs_more_noise():
    settings = {"noise_multiplier": None, "epsilon": 1, "steps": 100}
    usual, replacing = classifier_run(**settings), classifier_run(**settings, adjacency="replace")
    assert replacing.noise_multiplier > 1.5 * usual.noise_multiplier


def test_the_guarantee_is_the_planned_run_from_start_to_finish():
    run = classifier_run(noise_multiplier=None, epsilon=2, steps=None, epochs=2.5)
    planned = run.guarantee
    assert 1.99 < planned.epsilon <= 2
    assert (planned.delta, run.total_steps) == (1e-5, 10)
    first = next(iter(run))
    assert first.spent < run.guarantee.epsilon == planned.epsilon
    rest = list(run)
    assert [step.index for step in rest] == list(range(1, 10))
    assert [step.epoch for step in rest] == [0, 0, 0, 1, 1, 1, 1, 2, 2]
    assert rest[-1].spent == planned.epsilon


def test_delta_shrinks_for_large_data():
    assert classifier_run(dataset_size=10**6).guarantee.delta == 1e-7


def test_no_step_is_taken_past_the_budget():
    model = nn.Linear(4, 2)
    run = classifier_run(model)
    one, other = iter(run), iter(run)
    assert [next(one).index, next(other).index, next(one).index] == [0, 1, 2]
    before = snapshot(model)
    assert list(one) == list(other) == []
    with pytest.warns(hg.UtilityWarning, match="budget is spent"):
        run.fit()
    with pytest.raises(hg.BudgetExceeded):
        run.algorithm.stepper()()
    assert_unchanged(model, before)


@pytest.mark.parametrize(
    "foreign",
    [
        {"data": DataLoader(TensorDataset(*separable()), 10, shuffle=True)},
        {"data": WeightedRandomSampler([1.0] * 200, 200)},
        {"sampling": WeightedRandomSampler([1.0] * 200, 200)},
        {"sampling": "shuffle"},
    ],
)
def test_a_foreign_sampler_is_refused(foreign):
    with pytest.raises(hg.HushgradError, match=r"draws itself.*class weights"):
        classifier_run(**foreign)


def seed_everything():
    torch.manual_seed(0), random.seed(0), np.random.seed(0)


@pytest.mark.parametrize("source", ["noise", "sampling"])
def test_no_global_seed_repeats_noise_or_sampling(source):
    def seen():
        seed_everything()
        settings = {"noise_multiplier": 1, "batch_size": 200} if source == "noise" else {"batch_size": 100}
        return gradients_seen(torch.eye(200), **{"noise_multiplier": QUIET, "steps": 1, **settings})[1]

    assert (seen() - seen()).abs().max() > 1e-3


class Augmented:
    """Records drawn from every kind of generator, each seeded as a user would."""

    def __init__(self):
        self.own = {"torch": torch.Generator().manual_seed(0), "numpy": np.random.default_rng(0)}
        self.older = [np.random.RandomState(0), random.Random(0)]

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return draws(self.own, self.older)


def draws(own, older):
    others = [source.random() for source in (random, np.random, own["numpy"], *older)]
    return torch.tensor([torch.rand(()), torch.rand((), generator=own["torch"]), *others]).float() / 3


@pytest.mark.parametrize("workers", [0, 1])
def test_no_seed_repeats_augmentation(workers):
    def seen():
        seed_everything()
        return gradients_seen(Augmented(), 7, noise_multiplier=QUIET, batch_size=4, steps=3, workers=workers)[1]

    assert ((seen() - seen()).abs().amax(0) > 1e-5).all()


@pytest.mark.filterwarnings("ignore::hushgrad.SlowPathWarning")
def test_no_seed_repeats_the_draws_of_a_model_even_in_the_step_that_first_makes_them():
    def seen():
        seed_everything()
        model = Model(
            lambda s, x: s.w @ draws(s.own, s.older) * x if x > 0 else s.w.sum() * x,
            w=torch.ones(7),
            **vars(Augmented()),
        )
        data = torch.tensor([0.0] * 4 + [1.0] * 4)
        classifier_run(model, None, data, lambda m, x: m(x), noise_multiplier=QUIET, batch_size=8, steps=1).fit()
        return model.w.grad

    assert ((seen() - seen()).abs() > 1e-7).all()


def test_the_global_generators_do_not_count_the_examples():
    seed_everything()
    expected = torch.rand(()), random.random(), np.random.random()
    model = nn.Linear(7, 1)
    seed_everything()
    classifier_run(model, None, Augmented(), lambda m, x: m(x), batch_size=2).fit()
    assert (torch.rand(()), random.random(), np.random.random()) == expected


def test_an_insecure_seed_repeats_the_run_and_voids_the_guarantee():
    def trained(seed):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Dropout(), nn.Linear(4, 2))
        run = classifier_run(model, insecure_seed=seed).fit()
        return model[1].weight, run.guarantee

    (first, guarantee), (second, _), (other, _) = trained(0), trained(0), trained(1)
    assert torch.equal(first, second)
    assert not torch.equal(first, other)
    assert "VOID" in str(guarantee)
    assert trained(None)[1].void is None


@pytest.mark.parametrize("count", [256, 257])
def test_the_last_bits_of_a_step_do_not_show_whether_its_sum_needed_float64(count):
    model = nn.Linear(2000, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    data = torch.eye(1, 2000).expand(count, -1)
    settings = {"noise_multiplier": 1, "steps": 1, "batch_size": 300, "dataset_size": 300}
    hg.PrivateTraining(model, optimizer, data, lambda model, x: model(x)[:, 0], **settings).fit(progress=False)
    spacing = 2**-10 / 300
    assert torch.equal((model.weight.grad.double() / spacing).round().float() * spacing, model.weight.grad)
