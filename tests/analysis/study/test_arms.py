import copy
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from measuring import peak_bytes
from studied import at_zero, plane, sgd, skewed
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.parametrizations import spectral_norm

import hushgrad as hg
from hushgrad.analysis.experiments.probes import QUANTILES, ProbeSchedule
from hushgrad.analysis.experiments.runs import RunSetup, autograd_microbatch_size
from hushgrad.analysis.study.arms import train
from hushgrad.analysis.study.statistics import pool_probes
from hushgrad.data import Population
from hushgrad.evaluation.exact import Scores
from hushgrad.tasks import Settings, train_task
from hushgrad.tasks.pipeline import prepare

pytestmark = pytest.mark.filterwarnings("ignore::hushgrad.UtilityWarning")

SETTINGS = Settings(epsilon=3, steps=8, batch_size=20, insecure_seed=5)
RECIPE = hg.Recipe(learning_rate=0.3, momentum=0.9, schedule="linear", clip=0.5)
ARMS = [{"clipped": clipped, "noised": noised} for clipped in (False, True) for noised in (False, True)]


def layered():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))


def stochastic():
    return nn.Sequential(spectral_norm(nn.Linear(4, 5)), nn.Dropout(0.3), nn.Linear(5, 2))


def trained(task, settings=SETTINGS, rate=None, **setup):
    """A study's run, and the model that it ended with."""
    models = []

    def score(model):
        models.append(model)
        return Scores(np.zeros(1))

    run = train(RunSetup(name="", task=task, settings=settings, **setup), score, settings.insecure_seed, rate)
    return models[0], run


def weights(model):
    return parameters_to_vector(model.parameters()).detach()


def gradients_by_loop(model, task, rows):
    losses = (task.loss(model, [column[[row]] for column in task.data]).sum() for row in rows)
    return torch.stack([parameters_to_vector(torch.autograd.grad(loss, model.parameters())) for loss in losses])


@pytest.mark.parametrize("more", [{}, {"clip": hg.AdaptiveClip(), "moving_average": 0.9, "sampling": "fixed"}])
def test_the_probed_private_arm_gives_the_weights_that_train_releases(tmp_path, more):
    task, settings = plane(stochastic, recipe=RECIPE, units=torch.arange(200) // 2), replace(SETTINGS, **more)
    model, run = trained(task, settings, rate=0.1, schedule=ProbeSchedule(steps=(0, 3), fold=4, grid=(1, 2)))
    train_task(task, replace(settings, learning_rate=0.1), tmp_path, progress=False, force=True)
    released = safetensors.torch.load_file(tmp_path / "release" / "model.safetensors")
    assert len(run.probes) == 2
    assert all(torch.equal(value, released[name]) for name, value in model.state_dict().items())


@pytest.mark.parametrize(("clipped", "autograd_microbatch"), [(True, None), (False, None), (False, 7)])
def test_the_noiseless_arms_are_a_plain_loop_over_the_private_batches(clipped, autograd_microbatch):
    task = plane(layered, recipe=RECIPE, units=torch.arange(200) // 4)
    reference = prepare(task, SETTINGS)
    optimizer = torch.optim.SGD((model := copy.deepcopy(reference.model)).parameters(), lr=0.3, momentum=0.9)
    for step in range(8):
        by_unit = torch.stack(
            [gradients_by_loop(model, task, range(4 * u, 4 * u + 4)).mean(0) for u in reference.mechanism.draw()]
        )
        mean = (by_unit.renorm(2, 0, 0.5) if clipped else by_unit).sum(0) / 20
        for parameter, part in zip(
            model.parameters(), mean.split([p.numel() for p in model.parameters()]), strict=True
        ):
            parameter.grad = part.view_as(parameter)
        optimizer.param_groups[0]["lr"] = 0.3 * (1 - step / 8)
        optimizer.step()
    arm, _ = trained(task, clipped=clipped, noised=False, autograd_microbatch=autograd_microbatch)
    torch.testing.assert_close(weights(arm), weights(model), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("clip", "autograd_microbatch"),
    [
        (0.5, None),
        (0.5, 64),
        (hg.PerLayerClip(0.5, noise="proportional"), 64),
        (hg.AdaptiveClip(5, normalise=False), None),
    ],
)
def test_both_noised_arms_get_the_same_noise(clip, autograd_microbatch):
    # The gradient does not depend on the weights, so the arms' differences are their summed noise and nothing else.
    task = hg.Task(lambda: at_zero(30), sgd(1), torch.randn(200, 30), lambda model, x: model(x)[:, 0])
    settings = replace(SETTINGS, clip=clip, moving_average=0.5)
    ordinary, noise_only, clipping_only, private = (
        weights(trained(task, settings, autograd_microbatch=autograd_microbatch, **arm)[0]) for arm in ARMS
    )
    assert (private - clipping_only).std() > 0.02
    torch.testing.assert_close(noise_only - ordinary, private - clipping_only, atol=5e-3, rtol=0)


def test_only_the_arms_that_clip_divide_by_an_adaptive_threshold():
    task = plane(layered, recipe=RECIPE)
    settings = replace(SETTINGS, epsilon=None, noise_multiplier=1e-9, clip=hg.AdaptiveClip(0.2))
    ordinary, noise_only, clipping_only, private = (weights(trained(task, settings, **arm)[0]) for arm in ARMS)
    plain = weights(trained(task, replace(settings, clip=1.0), clipped=False, noised=False)[0])
    for found, expected in [(clipping_only, private), (ordinary, plain), (noise_only, plain)]:
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_plain_autograd_stands_in_only_where_it_means_the_same():
    task = plane()
    losses = [
        task.loss,
        lambda m, b: task.loss(m, b).mean(),
        lambda m, b: task.loss(m, (b[0] - b[0].mean(0) / 2, b[1])),
    ]
    sizes = [
        autograd_microbatch_size(stochastic(), loss, Population(task.data), torch.arange(20), 8) for loss in losses
    ]
    assert sizes == [8, None, None]


def test_groups_of_parameters_keep_the_ratio_of_their_rates():
    def optimizer(parameters):
        weight, bias = parameters
        return torch.optim.SGD([{"params": [weight], "lr": 4}, {"params": [bias], "lr": 1}])

    def loss(model, x):
        return model(x)[:, 0]

    def model():
        return copy.deepcopy(start)

    start, task = nn.Linear(1, 1), hg.Task(model, optimizer, torch.ones(20, 1), loss)
    moved = weights(start) - weights(trained(task, rate=0.5, clipped=False, noised=False)[0])
    assert moved.tolist() == pytest.approx([8 * 0.5, 8 * 0.125])


@pytest.mark.parametrize("sampling", ["poisson", "fixed"])
def test_a_probe_of_everyone_is_exact(sampling):
    task = plane(layered, lambda parameters: torch.optim.Adam(parameters, lr=0.1), rows=40, recipe=hg.Recipe(clip=0.5))
    settings, grid = replace(SETTINGS, sampling=sampling), (0.1, 0.5, 1)
    (snapshot,) = pool_probes(
        [trained(task, settings, schedule=ProbeSchedule(steps=(3,), fold=10, grid=grid))[1].probes], grid
    )

    run = prepare(task, settings)
    steps = iter(run.training)
    for _ in range(3):
        next(steps)
    each, before = gradients_by_loop(run.model, task, range(40)), weights(run.model)
    next(steps)
    noise = run.plan.noise_multiplier
    exact = hg.split_error(each, clip=grid, batch_size=20, noise_multiplier=noise, sampling=sampling)
    for measured, expected in zip(snapshot.errors, exact.errors, strict=True):
        assert vars(measured) == pytest.approx(vars(expected), rel=1e-4, abs=1e-7)
    assert (snapshot.cosine, snapshot.clip_rate) == pytest.approx(
        (exact.cosines[1], exact.errors[1].clip_rate), rel=1e-4
    )
    assert snapshot.update_cosine == pytest.approx(
        torch.cosine_similarity(before - weights(run.model), each.mean(0), 0)
    )
    for measured, part in [(snapshot.norms, each), (snapshot.layer_norms["0"], each[:, :25])]:
        assert list(measured.values()) == pytest.approx(np.quantile(part.norm(dim=1), QUANTILES), rel=1e-4)


def standing_still(gradients, probes, fold):
    task = hg.Task(lambda: at_zero(gradients.shape[1]), sgd(1e-9), gradients, lambda model, x: model(x)[:, 0])
    schedule = ProbeSchedule(steps=tuple(range(probes)), fold=fold, grid=(1,))
    return trained(task, replace(SETTINGS, steps=probes), schedule=schedule)[1].probes


def test_sampling_error_passes_neither_for_bias_nor_for_a_reversal():
    half = torch.randn(500, 50)
    probes = standing_still(torch.cat([half, -half]), probes=120, fold=10)
    # Uncorrected, the squared bias would be about (sqrt(50) - 1)^2 / 10 = 3.7, and the cosine near 1.
    assert abs(np.mean([probe.split[0, 0] for probe in probes])) < 0.2
    snapshots = [pool_probes([[probe] for probe in probes[start : start + 3]], (1,))[0] for start in range(0, 120, 3)]
    assert sum(snapshot.reversed for snapshot in snapshots) <= 2
    assert sum(snapshot.cosine is not None for snapshot in snapshots) <= 2


def test_a_reversal_is_flagged_before_and_after_the_optimizer():
    schedule, settings = ProbeSchedule(steps=(0,), fold=400, grid=()), replace(SETTINGS, batch_size=500)
    clipping, ordinary = (
        pool_probes([trained(skewed(), settings, schedule=schedule, clipped=clipped, noised=False)[1].probes], ())[0]
        for clipped in (True, False)
    )
    assert (clipping.reversed, clipping.uphill, clipping.cosine < -0.9) == (True, True, True)
    assert (ordinary.uphill, ordinary.update_cosine > 0.9) == (False, True)


def test_probing_builds_no_gradient_for_each_unit():
    task, settings = (
        plane(lambda: nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 2)), rows=1000, width=512),
        SETTINGS,
    )
    schedule = ProbeSchedule(steps=(0,), fold=250, grid=(1, 2, 4))
    assert peak_bytes(lambda: trained(task, replace(settings, steps=1), schedule=schedule)) < 40 * 4 * 512**2
