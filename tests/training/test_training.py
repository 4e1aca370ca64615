"""Training with the user's own model, optimizer and scheduler."""

import copy
import io

import pytest
import torch
from reference import assert_unchanged, snapshot
from runs import classification_loss, classifier_run, separable
from torch import nn

import hushgrad as hg

OPTIMIZERS = sorted(
    name
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and name != "Optimizer"
)


def test_the_defaults_learn_a_separable_problem():
    model, (x, y) = nn.Linear(4, 2), separable(2000)
    hg.PrivateTraining(model, torch.optim.SGD(model.parameters(), 0.1), (x, y), classification_loss, epsilon=3).fit()
    assert (model(x).argmax(1) == y).float().mean() > 0.93


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_without_noise_or_clipping_any_optimizer_takes_its_ordinary_steps(name):
    def optimizer_of(model):
        return getattr(torch.optim, name)(model.parameters(), 0.01, **({"max_iter": 1} if name == "LBFGS" else {}))

    private, data = nn.Linear(4, 2, bias=False), separable()
    ordinary = copy.deepcopy(private)
    optimizer = optimizer_of(ordinary)

    def closure():
        optimizer.zero_grad()
        (loss := classification_loss(ordinary, data).mean()).backward()
        if name == "SparseAdam":
            ordinary.weight.grad = ordinary.weight.grad.to_sparse()
        return loss

    for _ in range(3):
        optimizer.step(closure)
    classifier_run(private, optimizer_of(private), data, noise_multiplier=1e-12, clip=100, batch_size=200).fit()
    torch.testing.assert_close(private.weight, ordinary.weight, rtol=0, atol=2e-4)


def test_a_fused_optimizer_reads_a_channels_last_gradient_in_order():
    def trained(layout):
        torch.manual_seed(0)
        model = nn.Conv2d(3, 2, 2).to(memory_format=layout)
        optimizer = torch.optim.Adam(model.parameters(), 0.1, fused=True)
        classifier_run(model, optimizer, torch.randn(60, 3, 2, 2), lambda m, x: m(x).sum(), insecure_seed=0).fit()
        return model.weight

    torch.testing.assert_close(trained(torch.channels_last), trained(torch.contiguous_format), atol=1e-2, rtol=0)


def test_the_scheduler_advances_once_a_step():
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    run = classifier_run(model, optimizer, scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    assert [step.metrics["learning_rate"] for step in run] == [1, 0.5, 0.25]


def test_only_what_the_optimizer_holds_is_trained_and_that_may_grow():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    optimizer, before = torch.optim.SGD(model[1].parameters(), 1.0), snapshot(model[0])
    steps = iter(classifier_run(model, optimizer))
    next(steps)
    assert_unchanged(model[0], before)
    assert model[0].weight.grad is None
    optimizer.add_param_group({"params": model[0].parameters()})
    next(steps)
    assert not torch.equal(model[0].weight, before["weight"])


def test_the_model_stays_a_plain_module():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))

    def outline():
        return [
            (type(m), {k: len(v) if isinstance(v, dict) else v for k, v in vars(m).items()}) for m in model.modules()
        ]

    before = copy.deepcopy(outline())
    classifier_run(model).fit()
    assert outline() == before
    torch.save(model, saved := io.BytesIO())
    assert b"hushgrad" not in saved.getvalue()


def test_making_a_run_changes_nothing():
    model = nn.Linear(4, 2)
    before = snapshot(model)
    classifier_run(model)
    assert_unchanged(model, before)
    assert model.weight.grad is None


def test_training_works_under_no_grad():
    model = nn.Linear(4, 2)
    with torch.no_grad():
        step = next(iter(classifier_run(model)))
    assert step.internal["median_norm"] > 0


def test_internal_figures_describe_the_batch():
    model, data = nn.Linear(4, 2), separable(51)
    expected = classification_loss(model, data).mean().item()
    step = next(iter(classifier_run(model, data=data, batch_size=51, clip=1e-6)))
    assert step.internal["loss"] == pytest.approx(expected)
    assert (step.internal["batch_size"], step.internal["clip_rate"], step.internal["non_finite"]) == (
        51,
        1,
        0,
    )


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_goes_to_standard_error_unless_turned_off(terminal, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    classifier_run().fit(progress=False)
    assert capsys.readouterr() == ("", "")
    classifier_run().fit()
    output, errors = capsys.readouterr()
    assert not output
    assert "3/3" in errors
