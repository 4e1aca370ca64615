import json
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl
import pytest
import torch
from audit_faults import (
    CENTRAL,
    CLIENTS,
    FAULTS,
    clipping_the_batch,
    loss,
    no_clipping,
    noise_over_batch_size,
    sampling_twice_as_often,
    small_task,
)
from torch import nn

import hushgrad as hg
from hushgrad.analysis.audit import attacks, audit
from hushgrad.data import Population
from hushgrad.gradients.bounds import Bound
from hushgrad.mechanism import GradientMechanism, dpsgd
from hushgrad.mechanism.sampling import PoissonSampler
from hushgrad.randomness import Keystream

full = partial(audit, canaries=200, progress=False, insecure_seed=0)
quick = partial(full, quick=True)
BRIEF = CENTRAL | {"steps": 2, "canaries": 20}
PATIENTS = torch.arange(200) // 2


@pytest.mark.parametrize(
    "settings",
    [
        CENTRAL | {"sampling": "fixed", "diagnostics": True},
        CENTRAL | {"clip": hg.PerLayerClip({"0": 0.2, "2": 1.0}, noise="proportional"), "adjacency": "replace"},
        CENTRAL | {"clipping": "automatic", "dataset_size": 300, "views": 2},
        CENTRAL | {"clip": hg.AdaptiveClip(1000, normalise=False)},
        CLIENTS | {"clipping": "adaptive", "weight_cap": 4, "partition": "dirichlet:0.1", "canaries": 40},
    ],
)
def test_the_real_code_passes_every_check(settings):
    result = quick(small_task(), **settings)
    assert result.failed == []
    assert result.epsilon_lower_bound <= result.epsilon_claimed <= 2


def test_dropout_and_weight_decay_raise_no_alarm():
    task = small_task(
        lambda: nn.Sequential(nn.Dropout(), nn.Linear(8, 3)), optimizer=partial(torch.optim.SGD, weight_decay=30)
    )
    result = quick(task, **CLIENTS, canaries=40)
    assert result.passed
    assert "was not looked for" in result.checks[2].found


@pytest.mark.parametrize("settings", [CENTRAL, CLIENTS | {"canaries": 40}], ids=["central", "clients"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_its_check(fault, settings, monkeypatch):
    fault(monkeypatch)
    result = quick(small_task(), **settings)
    assert FAULTS[fault] in result.failed
    of_the_noise = [name.startswith("noise") for name in result.failed if "canaries" not in name]
    assert len(set(of_the_noise)) == 1
    if fault in (no_clipping, noise_over_batch_size) and settings is CENTRAL:
        assert result.canaries["gradient"].epsilon_lower_bound > 2
        assert "gradient canaries" in str(result).partition("FAILED: ")[2].partition(".")[0]


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
def test_missing_clipping_shows_however_short_the_clients_steps_are(kind, monkeypatch):
    no_clipping(monkeypatch)
    result = quick(small_task(optimizer=partial(kind, lr=1e-6)), **CLIENTS | {"rounds": 3, "epsilon": 1}, canaries=40)
    assert result.failed == ["gradient canaries", "sensitivity"]


def test_canaries_expose_a_sampler_that_draws_everyone(monkeypatch):
    monkeypatch.setattr(PoissonSampler, "draw", lambda self, step: torch.arange(self._population))
    settings = {"epsilon": 1, "steps": 40, "batch_size": 10}
    assert quick(small_task(), **settings).failed == ["gradient canaries", "sampling"]


@pytest.mark.parametrize("settings", [{"epsilon": 2, "steps": 8, "batch_size": 20}, CLIENTS | {"cohort_size": 15}])
def test_sampling_at_twice_the_rate_is_exposed(settings, monkeypatch):
    sampling_twice_as_often(monkeypatch)
    assert "sampling" in quick(small_task(), **settings, canaries=100).failed


@pytest.mark.parametrize(("purpose", "check"), [("noise", "noise correlation"), ("sampling", "sampling")])
def test_a_key_from_the_global_generator_is_exposed_by_an_audit_without_a_seed(purpose, check, monkeypatch):
    def keyed(seed, use):
        return Keystream(int(torch.randint(2**62, ())) if use == purpose else seed, use)

    monkeypatch.setattr(dpsgd, "Keystream", keyed)
    assert check in quick(small_task(), **BRIEF, insecure_seed=None).failed


def test_records_that_are_not_finite_hide_no_fault(monkeypatch):
    task = small_task()
    task.data[0][:180, 0] = torch.nan
    assert quick(task, **BRIEF).passed
    clipping_the_batch(monkeypatch)
    assert "sensitivity" in quick(task, **BRIEF).failed
    task.data[0][:, 0] = torch.nan
    with pytest.raises(hg.DataError, match="finite"):
        quick(task, **BRIEF)


def test_a_gradient_that_is_not_finite_and_gets_through_fails_the_sensitivity_check(monkeypatch):
    add_noise = GradientMechanism.add_noise

    def letting_it_through(self, total, *arguments):
        noised = add_noise(self, total, *arguments)
        total.flat.add_(0 * total.norms.sum())
        return noised

    monkeypatch.setattr(GradientMechanism, "add_noise", letting_it_through)
    result = quick(small_task(), **BRIEF)
    assert result.failed == ["sensitivity"]
    assert "the worst was a gradient that is not finite" in result.checks[2].found


def test_an_audit_whose_canaries_do_not_arrive_is_refused(monkeypatch):
    monkeypatch.setattr(Bound, "scales", lambda self, norms: torch.zeros_like(norms))
    with pytest.raises(hg.ModelError, match="did not reach"):
        quick(small_task(), **BRIEF)


def test_a_loss_that_carries_state_between_examples_is_exposed():
    sign = [1]

    def stateful(model, batch):
        sign[0] *= 1 if float(batch[0][0, 0]) > 0 else -1
        return sign[0] * loss(model, batch)

    assert quick(replace(small_task(), loss=stateful), **BRIEF).failed == ["sensitivity"]


def test_the_planned_guarantee_is_void_but_the_ceiling_is_that_of_a_real_run():
    result = quick(small_task(), **BRIEF)
    assert hg.Guarantee.from_json(result.planned_guarantee.to_json()).void
    assert 0.01 < result.ceiling[0.01] < 0.1


def test_clipping_each_example_of_a_unit_is_exposed(monkeypatch):
    task, settings = small_task(units=PATIENTS), CENTRAL | {"combine": "sum", "batch_size": 50}
    assert quick(task, **settings).passed
    batch = Population.batch
    monkeypatch.setattr(Population, "batch", lambda *arguments: batch(*arguments)._replace(members=None))
    assert "sensitivity" in quick(task, **settings).failed


def test_one_small_parameter_without_noise_is_named(monkeypatch):
    def all_but_a_bias(total, policy):
        return [(part.view(-1), policy.sensitivity) for name, part in total.gradients.items() if name != "2.bias"]

    monkeypatch.setattr(dpsgd, "noised_parts", all_but_a_bias)
    failures = {check.name: check.found for check in quick(small_task(), **CENTRAL).checks if not check.passed}
    assert "'2.bias'" in failures["noise variance"]


def test_a_constant_key_is_exposed_by_an_audit_without_a_seed(monkeypatch):
    build = GradientMechanism.__init__
    monkeypatch.setattr(GradientMechanism, "__init__", lambda *a, **named: build(*a, **named | {"insecure_seed": 7}))
    assert "noise correlation" in quick(small_task(), **CENTRAL, insecure_seed=None).failed


@pytest.fixture(scope="module")
def memorised():
    """A model that can learn its few images by heart."""
    x = torch.randn(1200, 1, 16, 16, generator=torch.Generator().manual_seed(0))
    y = torch.arange(1200) % 20
    return hg.Task(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(256, 20)),
        partial(torch.optim.SGD, lr=3.0),
        (x[:200], y[:200]),
        loss,
        (x[200:], y[200:]),
    )


def test_input_canaries_show_a_model_that_memorises(memorised):
    result = quick(memorised, noise_multiplier=1e-3, steps=20, batch_size=200)
    assert result.canaries["input"].epsilon_lower_bound > 1


def test_the_noise_stops_membership_inference_and_reconstruction(memorised):
    result = full(memorised, epsilon=0.5, steps=15, batch_size=200)
    assert result.membership.noiseless.auc > 0.75
    assert result.membership.private.auc < 0.6
    assert result.reconstruction.unprotected > 0.999
    assert abs(result.reconstruction.private) < 0.2
    assert result.page().to_html().count('src="data:image/png;base64,') == 12
    data = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert "pictures" not in data["reconstruction"]
    assert data["planned_guarantee"]["void"]


def test_only_client_level_privacy_hides_the_class_mix():
    x = torch.randn(3000, 1, 6, 6)
    y = x.flatten(1)[:, :3].argmax(1)
    model = lambda: nn.Sequential(nn.Conv2d(1, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(64, 3))  # noqa: E731
    result = full(hg.Task(model, torch.optim.SGD, (x, y), loss), epsilon=2, steps=2)
    errors = result.class_mix.errors
    assert errors["record-level privacy"] < 0.08 < 0.25 < errors["client-level privacy"]
    assert result.reconstruction.method == "gradient matching"
    assert result.reconstruction.unprotected > 0.9 > 0.4 > result.reconstruction.private
    assert (result.membership.members, result.membership.others) == (2250, 750)


def test_a_task_that_suits_no_demonstration_is_told_so():
    records = [{"tokens": torch.randint(9, (2 + row % 2,))} for row in range(40)]
    task = hg.Task(
        lambda: nn.Embedding(9, 2), torch.optim.Adam, records, lambda model, b: model(b["tokens"]).square().mean()
    )
    result = full(task, epsilon=2, steps=2, canaries=20)
    assert result.passed
    assert list(result.left_out) == ["reconstruction", "class_mix"]


def test_a_seed_repeats_the_audit_and_leaves_the_global_generator():
    state = torch.get_rng_state()
    first, second = (quick(small_task(), **CENTRAL).to_dict() for _ in range(2))
    assert first == second
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"canaries": 5}, "canaries"),
        ({"canaries": 10**6}, "at most"),
        ({"confidence": 1}, "confidence"),
        ({"ledger": "budget.json"}, "ledger cannot be audited"),
        ({"epoch": 3}, "a setting's name"),
        ({"clients": 4, "protect": "record"}, "audit those on its data"),
        ({"clients": 4, "protect": "client", "trust": "local"}, "trust 'local'"),
        ({"clip": hg.PerLayerClip({"0.weight": 1, "0.bias": 1, "2": 1})}, "module"),
    ],
)
def test_what_cannot_be_audited_is_refused_by_name(changes, words):
    with pytest.raises(hg.SettingError, match=words):
        quick(small_task(), epsilon=2, **changes)


def test_a_task_that_the_audit_cannot_use_is_refused():
    model, task = nn.Linear(8, 3), small_task()
    with pytest.raises(hg.ModelError, match="same weights"):
        quick(small_task(lambda: model), **CENTRAL)
    with pytest.raises(hg.ModelError, match="did not take it"):
        quick(small_task(optimizer=lambda parameters: torch.optim.SGD(list(parameters)[:1])), **CENTRAL)
    with pytest.raises(hg.DataError, match="at least 16"):
        quick(replace(task, data=tuple(field[:9] for field in task.data)), epsilon=2)


def test_a_table_row_is_rebuilt_whole_from_an_update_without_privacy():
    random = np.random.default_rng(0)
    age = random.integers(20, 90, 400)
    frame = pl.DataFrame({"age": age, "job": random.choice(["clerk", "nurse", "driver"], 400), "ill": age > 55})
    columns = [{"name": "age", "knots": [20, 40, 60, 90]}, {"name": "job", "categories": ["clerk", "nurse", "driver"]}]
    schema = {"target": "ill", "classes": ["false", "true"], "columns": columns, "other_columns": "ignore"}
    result = full(hg.open_table(frame, unit="row", schema=schema, insecure_seed=0), epsilon=1, steps=2, canaries=20)
    assert result.reconstruction.unprotected > 0.999
    assert result.reconstruction.private < 0.6


def test_an_attack_that_fails_without_privacy_gives_no_reassuring_figure(monkeypatch):
    monkeypatch.setattr(attacks, "_solved", lambda weight, bias: torch.zeros(weight.shape[1]))
    result = full(small_task(), **BRIEF)
    assert result.reconstruction is None
    assert "even without privacy" in result.left_out["reconstruction"]
