"""Training with correlated noise releases what its guarantee states, also across skipped steps and resumption."""

import math
import warnings
from pathlib import Path
from uuid import UUID

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy.linalg import toeplitz
from scipy.stats import binomtest
from torch import nn

import hushgrad as hg
from hushgrad.accounting import Plan
from hushgrad.accounting.correlation import Banded, BufferedToeplitz, Correlation, CyclicPoisson, FixedTurns
from hushgrad.data.fingerprints import fingerprints
from hushgrad.data.records import as_records
from hushgrad.gradients import GradientSum
from hushgrad.gradients.bounds import FlatClip
from hushgrad.mechanism import GradientMechanism, PerLayerClip
from hushgrad.mechanism.assumptions import Provenance
from hushgrad.mechanism.events import gradient_query

pytestmark = pytest.mark.filterwarnings("ignore::hushgrad.errors.UtilityWarning")

UNITS = 60
BLT = BufferedToeplitz(noise_multiplier=1, weights=(0.3, 0.2), decays=(0.9, 0.5))
BAND = Banded(noise_multiplier=1, bands=(0.9, 0.5, 0.2))
TURNS = FixedTurns(participations=1, separation=1)


def mechanism_with(matrix, pattern, *, steps, policy=FlatClip(0.5), batch_size=4, population=UNITS):  # noqa: B008
    correlation = Correlation(matrix=matrix, pattern=pattern)
    plan = Plan.resolve(UNITS, noise_multiplier=3, steps=steps, batch_size=batch_size, noise=correlation)
    query = gradient_query(plan, policy.sensitivity, Provenance(), None)
    return GradientMechanism(policy, plan, query=query, population=population, places_key=1, insecure_seed=0)


@pytest.mark.parametrize("policy", [FlatClip(0.5), PerLayerClip(0.5, noise="proportional")], ids=["flat", "by layer"])
@pytest.mark.parametrize("matrix", [BLT, BAND], ids=["BLT", "banded"])
def test_released_noise_has_the_stated_covariance_and_starts_afresh_after_a_skipped_step(matrix, policy):
    mechanism = mechanism_with(matrix, TURNS, steps=11, policy=policy)
    parameters = {"a.weight": torch.zeros(70_001), "b.weight": torch.zeros(30_000)}
    released = []
    for step in (0, 1, 2, 3, 4, 5, 6, 8, 9, 10):
        mechanism.steps.forfeit(step)
        total = GradientSum(parameters, policy.bound(parameters))
        mechanism.add_noise(total)
        released.append(total.flat.numpy() * 4 / (3 * 0.5))
    stated = np.tril(toeplitz(mechanism.event.noise.coefficients(10)))
    stated[7:, :7] = 0
    root = np.linalg.inv(stated)
    assert np.cov(released) == pytest.approx(root @ root.T, abs=0.025)


@pytest.mark.parametrize(("batch_size", "steps", "population"), [(7, 26, 60), (7, 9, 60), (60, 4, 60), (25, 8, 200)])
def test_every_unit_keeps_to_the_stated_turns(batch_size, steps, population):
    mechanism = mechanism_with(BLT, TURNS, steps=steps, batch_size=batch_size, population=population)
    stated = mechanism.event.sampling
    joined = np.array([mechanism.draw(step).bincount(minlength=population) for step in range(steps)])
    assert joined.max() == 1
    assert joined.sum(0).max() == stated.participations
    assert joined.sum(0).min() >= steps * batch_size // UNITS
    assert all((np.diff(np.flatnonzero(own)) >= stated.separation).all() for own in joined.T)


def test_a_unit_is_drawn_only_in_the_steps_of_its_group_and_there_at_the_stated_rate():
    mechanism = mechanism_with(BAND, CyclicPoisson(groups=4, rate=1), steps=2000)
    assert mechanism.event.sampling == CyclicPoisson(groups=4, rate=4 * 4 / UNITS)
    joined = np.array([mechanism.draw(step).bincount(minlength=UNITS) for step in range(2000)])
    by_group = joined.reshape(-1, 4, UNITS).sum(0)
    assert ((by_group > 0).sum(0) == 1).all()
    assert min(binomtest(count, 500, 16 / UNITS).pvalue for count in by_group.sum(0)) > 1e-4


class Rows(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return (self.rows[index],)


def traced_run(order=slice(None), *, as_dataset=False, **settings):
    """A run in which each unit's gradient falls on a weight of its own, far above the noise."""
    model = nn.Linear(UNITS, 1, bias=False)
    rows = torch.eye(UNITS)[order]
    settings = {"noise": "correlated", "noise_multiplier": 1e-3, "batch_size": 6, "epochs": 2, **settings}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = Rows(rows) if as_dataset else (rows,)
    return hg.PrivateTraining(model, optimizer, data, lambda model, batch: model(batch[0])[:, 0], **settings)


def batches_of(run, until=None):
    """The units of each step, by its index, as the optimizer saw them."""
    seen = {}
    handed = []
    weight = run.algorithm.model.weight
    run.algorithm.optimizing.optimizer.register_step_pre_hook(lambda *_: handed.append(weight.grad[0] * 6 > 0.5))
    for step in run:
        seen[step.index] = handed[-1].nonzero()[:, 0].tolist()
        if step.index == until:
            break
    return seen


@pytest.mark.parametrize("settings", [{}, {"as_dataset": True, "workers": 1}], ids=["tensors", "read ahead"])
def test_units_keep_their_turns_when_two_copies_of_a_run_take_its_steps_between_them(tmp_path, settings):
    first = traced_run(**settings)
    before = batches_of(first, until=9)
    first.save(tmp_path / "run.safetensors")
    second = traced_run(**settings).load(tmp_path / "run.safetensors")
    steps = iter(first)
    next(steps)
    after = batches_of(second, until=13)
    handed = []
    weight = first.algorithm.model.weight
    first.algorithm.optimizing.optimizer.register_step_pre_hook(lambda *_: handed.append(weight.grad[0] * 6 > 0.5))
    after |= {step.index: handed[-1].nonzero()[:, 0].tolist() for step in steps}
    assert sorted(unit for batch in before.values() for unit in batch) == list(range(UNITS))
    assert after == {step: before[step - 10] for step in range(11, 20)}


@pytest.mark.parametrize("kind", [str, Path, float, np.datetime64, lambda text: {"a": [UUID(text * 32)]}])
def test_records_that_differ_only_in_an_object_have_fingerprints_of_their_own(kind):
    notes = np.empty(5, object)
    for row in range(1, 5):
        notes[row] = kind(str(row))
    assert len(set(fingerprints(as_records({"y": torch.zeros(5), "note": notes})))) == 5


@pytest.mark.parametrize("as_dataset", [False, True])
def test_a_run_does_not_resume_on_reordered_data_or_without_its_key(tmp_path, as_dataset):
    path = tmp_path / "run.safetensors"
    run = traced_run(as_dataset=as_dataset)
    batches_of(run, until=3)
    run.save(path)
    with pytest.raises(hg.DataError, match="same order"):
        traced_run([1, 0, *range(2, UNITS)], as_dataset=as_dataset).load(path)
    with pytest.raises(hg.SettingError, match="noise is 'gaussian' here, but 'correlated'"):
        traced_run(noise="gaussian", as_dataset=as_dataset).load(path)
    (file,) = tmp_path.glob(".unit-order-*")
    assert file.stat().st_mode & 0o077 == 0
    file.unlink()
    with pytest.raises(hg.DataError, match="missing or damaged"):
        traced_run(as_dataset=as_dataset).load(path)


def test_a_checkpoint_holds_neither_the_noise_nor_the_key(tmp_path):
    names = {}
    for noise in ("gaussian", "correlated"):
        run = traced_run(noise=noise)
        batches_of(run, until=3)
        run.save(tmp_path / noise)
        names[noise] = {name: values.shape for name, values in load_file(tmp_path / noise).items() if values.ndim > 1}
    assert names["correlated"] == names["gaussian"]
    assert str(run.algorithm._unit_order.key).encode() not in (tmp_path / "correlated").read_bytes()
    assert run.algorithm.mechanism.state_dict() == {}


def test_users_are_charged_to_a_ledger_once_although_the_run_is_resumed_with_its_rows_in_another_order(tmp_path):
    ledger = hg.Ledger(tmp_path / "ledger.json", epsilon=8, delta=1e-5)
    settings = {"noise_multiplier": None, "epsilon": 3, "batch_size": 3, "ledger": ledger}
    order = torch.arange(UNITS)
    first = traced_run(order, units=order // 2, **settings)
    batches_of(first, until=4)
    first.save(tmp_path / "run.safetensors")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Steps")
        second = traced_run(order.flip(0), units=order.flip(0) // 2, **settings).load(tmp_path / "run.safetensors")
        second.fit(progress=False)
    assert second.guarantee.events == first.guarantee.events
    assert second.guarantee.unit == "user"
    assert math.isclose(second.guarantee.epsilon, 3, rel_tol=2e-3)
    assert len(ledger.entries) == 1


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"clip": hg.AdaptiveClip()}, "adaptive clipping"),
        ({"diagnostics": True}, "diagnostics"),
        ({"sampling": "fixed"}, "sampling 'fixed'"),
        ({"noise": "auto"}, "'correlated'"),
    ],
)
def test_what_correlated_noise_cannot_support_is_refused_by_name(settings, words):
    with pytest.raises(hg.SettingError, match=words):
        traced_run(**settings)
