import numpy as np
import polars as pl
import pytest
import torch
from scipy.stats import lognorm
from sklearn.metrics import mean_poisson_deviance

from hushgrad.accounting import Reserve
from hushgrad.data import Population
from hushgrad.mechanism.queries import Queries
from hushgrad.sklearn import PrivateClassifier, PrivateRegressor
from hushgrad.tables.models import SHRINKAGES, TableNetwork, optimizer_for, poisson_loss
from hushgrad.tasks.calibration.evidence import RowCounts
from hushgrad.tasks.calibration.tails import excess_over
from hushgrad.tasks.optimizers import linear_decay
from hushgrad.tasks.recipes import Recipe

ROWS = 6000


@pytest.fixture
def random():
    return np.random.default_rng(0)


def columns_of(estimator):
    return {column["name"]: column for column in estimator.description_["encoding"]["columns"]}


def test_a_count_that_peaks_at_other_hours_on_working_days_is_learned(random):
    hour = random.integers(12, size=ROWS)
    working = random.integers(2, size=ROWS)
    rate = 5 * np.exp(2.5 * np.where(working, hour % 5 == 3, hour == 6))
    frame = pl.DataFrame({"hour": hour, "working": working, "noise": random.normal(size=ROWS)})
    model = PrivateRegressor(3, insecure_seed=0).fit(frame, random.poisson(rate))
    assert columns_of(model)["hour"]["values"] == list(range(12))
    assert model.score(frame, rate) > 0.9
    assert set(model.explain().interactions[0].columns) == {"hour", "working"}
    assert model.feature_importances_[2] < 0.05


def test_numeric_codes_get_features_of_their_own_unless_they_are_rare(random):
    codes = np.sort(random.choice(np.arange(25000, 90000) / 100, 30, replace=False))
    index = random.integers(30, size=ROWS)
    diagnosis = codes[index]
    diagnosis[:3] = 123.45
    frame = pl.DataFrame({"diag_1": diagnosis})
    model = PrivateClassifier(3, epochs=10, insecure_seed=0).fit(frame, index % 2)
    assert columns_of(model)["diag_1"]["values"] == codes.tolist()
    assert model.score(frame, index % 2) > 0.97


def test_only_an_amount_that_crowds_near_zero_gets_a_log_link_and_coef_is_its_slope(random):
    x = random.normal(size=(ROWS, 2))
    signal = 0.8 * x[:, 0] - 0.4 * x[:, 1]
    for target, link in ((random.poisson(3 * np.exp(signal)), "log"), (50 + signal + random.normal(size=ROWS), None)):
        model = PrivateRegressor(8, epochs=10, insecure_seed=0).fit(x, target)
        assert model.description_["encoding"].get("link") == link
        assert model.coef_ == pytest.approx([0.8, -0.4], abs=0.1)
        assert model.intercept_ == pytest.approx(np.log(3) if link else 50, abs=0.15)


def test_a_classifiers_coef_is_for_the_second_of_its_classes_and_categories_have_none(random):
    x = random.normal(size=(ROWS, 1))
    # The rarer label sorts first, and is the model's own positive class.
    labels = np.where(random.logistic(size=ROWS) < x[:, 0] - 1, "a", "b")
    model = PrivateClassifier(8, epochs=5, insecure_seed=0).fit(x, labels)
    assert (model.coef_.shape, model.intercept_.shape) == ((1, 1), (1,))
    assert (model.coef_[0, 0], model.intercept_[0]) == pytest.approx((-1, 1), abs=0.2)
    assert not hasattr(model.fit(np.where(x > 0, "high", "low"), labels), "coef_")


def test_the_poisson_loss_is_half_of_scikit_learns_deviance():
    observed = torch.tensor([0.0, 0.5, 7.0, torch.nan])
    predicted = torch.tensor([[0.3], [2.0], [1.0], [1.0]])
    losses = poisson_loss(torch.nn.Identity(), (predicted - 0.8, observed - 0.8), mean=0.8)
    assert losses[3] == 0
    assert 2 * losses[:3].mean() == pytest.approx(mean_poisson_deviance(observed[:3], predicted[:3, 0]), rel=1e-5)


@pytest.mark.parametrize(("rate", "steps"), [(0.01, 2000), (2.0, 400)])
def test_weight_decay_shrinks_each_parameter_as_stated_whatever_the_learning_rate(rate, steps):
    from hushgrad.tables.encoder import Encoder
    from hushgrad.tables.schema import InputColumn, Target

    encoder = Encoder((InputColumn(name="x", knots=(0, 1)),))
    model = TableNetwork("interactions", encoder, Target(name="y", classes=("a", "b", "c")))
    optimizer = optimizer_for("interactions")(model.parameters())
    for group in optimizer.param_groups:
        group |= {"lr": rate, "momentum": 0.5}
        torch.nn.init.ones_(group["params"][0]).grad = torch.zeros_like(group["params"][0])
    scheduler = linear_decay(optimizer, Recipe(schedule="linear"), steps)
    for _ in range(steps):
        optimizer.step()
        scheduler.step()
    shrunk = {name: -values.mean().log().item() for name, values in model.named_parameters()}
    assert shrunk == pytest.approx(SHRINKAGES, rel=0.05, abs=1e-6)


@pytest.mark.parametrize("spread", [0.3, 1.0, 1.6])
def test_what_clipping_takes_is_extrapolated_to_two_hundredths_of_the_total(spread):
    values = lognorm(spread).ppf((np.arange(ROWS) + 0.5) / ROWS)
    bound = values[-15]
    reserve = Reserve(purpose="test", share=0.5, noise_multiplier=10.0)
    rows = RowCounts(ROWS, 0, 1, 1, ROWS)
    population = Population((torch.zeros(ROWS),))
    found = [excess_over(Queries(population, reserve, ROWS, seed), values, bound, rows, 0.5) for seed in range(150)]
    exact = (values - bound).clip(min=0).sum()
    assert np.mean(found) == pytest.approx(exact, abs=0.02 * values.sum())


def test_the_survival_recipe_gives_the_observed_hazards(random):
    from survival import hazards, person_periods

    frail = random.integers(2, size=8000)
    true_hazards = np.outer(1 + frail, [0.3, 0.05, 0.1, 0.2])
    time = np.argmax(np.column_stack([random.random((8000, 4)) < true_hazards, np.ones(8000)]), 1) + 0.5
    censored = random.integers(2, 9, 8000)
    people = pl.DataFrame({"frail": frail, "time": np.minimum(time, censored), "event": (time < censored) * 1})
    found = hazards(person_periods(people, "time", "event", 1, 4), 4, 3, epochs=10, insecure_seed=0, progress=False)
    np.testing.assert_allclose(found["predicted"], found["observed"], atol=0.035)
