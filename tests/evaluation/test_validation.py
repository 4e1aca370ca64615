import copy
import math

import numpy as np
import pytest
import torch
from runs import classification_loss, separable
from torch import nn
from torch.utils.data import Dataset, Subset, TensorDataset

import hushgrad as hg
from hushgrad.accounting import Plan
from hushgrad.data import Population
from hushgrad.evaluation.metrics import Metric
from hushgrad.evaluation.overlap import refuse_overlap
from hushgrad.evaluation.validation import Validation, Validator
from hushgrad.tasks import open_task

pytestmark = pytest.mark.filterwarnings("ignore:Each validation score")


class Dial(nn.Module):
    """A model whose score on any data is its one weight."""

    def __init__(self):
        super().__init__()
        self.score = nn.Parameter(torch.zeros(()))

    def turn(self, score):
        self.score.data.fill_(score)


def reading(model, batch):
    return model.score


def validator(validation, model=None, training=None, seed=None, **budget):
    training = training or Population(separable())
    budget = {"epsilon": 3, "steps": 10, "side_releases": validation.releases, **budget}
    plan = Plan.resolve(len(training), **budget, side_share=validation.share)
    return Validator(validation, model or nn.Linear(4, 2), training, plan, insecure_seed=seed)


def follow(scores, seed=None, size=500, **settings):
    """The validator after it has seen the true `scores`, or has stopped."""
    model, settings = Dial(), {"metric": reading, "checks": len(scores), **settings}
    checker = validator(Validation(torch.randn(size, 1), **settings), model, seed=seed, steps=len(scores))
    for steps, score in enumerate(scores, 1):
        model.turn(score)
        checker.check(steps)
        if checker.should_stop:
            break
    return checker


@pytest.mark.parametrize(("steps", "checks"), [(100, 10), (101, 7), (3, 10), (1, 1)])
def test_checks_are_evenly_spread_and_end_at_the_last_step(steps, checks):
    checker = validator(Validation(separable(), checks=checks), steps=steps)
    due = [taken for taken in range(steps + 5) if checker.due(taken)]
    assert (len(due), due[-1], checker.event.steps) == (min(steps, checks), steps, checks)
    assert np.ptp(np.diff([0, *due])) <= 1


def test_public_data_is_scored_exactly_and_for_free():
    model, (x, y) = nn.Linear(4, 2), separable()
    checker = validator(Validation((x, y), public=True), model)
    assert checker.check(1) == pytest.approx((model(x).argmax(1) == y).double().mean().item())
    assert checker.event is None
    assert "declared public" in checker.public[0]


def test_scores_carry_the_noise_of_the_event():
    checker = follow([0.5] * 300, size=20_000, patience=None)
    noise_std = checker.event.noise.noise_multiplier / 2 / 20_000
    assert np.std([check["score"] for check in checker.history]) == pytest.approx(noise_std, rel=0.25)


def test_under_add_remove_the_size_of_the_validation_data_stays_private():
    checkers = [validator(Validation(separable(count)), dataset_size=200) for count in (100, 101)]
    assert checkers[0].event == checkers[1].event
    assert checkers[0].public == ()
    model = Dial()
    model.turn(0.8)
    checker = validator(Validation(torch.randn(20_000, 1), metric=reading), model, dataset_size=200)
    assert checker.check(1) == pytest.approx(0.8, abs=0.01)


def test_the_best_weights_are_a_copy_and_patience_counts_from_them():
    checker = follow([0.2, 0.7, 0.6, 0.75, 0.5, 0.7, 0.6, 0.9], public=True)
    assert [check["best"] for check in checker.history] == [False, False, False, True, False, False, False]
    assert checker.best_weights["score"] == 0.75


def test_a_loss_is_best_where_it_is_lowest_and_worst_where_it_is_nan():
    checker = follow([3, 1, 2, math.nan], metric=Metric(reading, high=5, lower_is_better=True), public=True)
    assert [check["score"] for check in checker.history] == pytest.approx([3, 1, 2, 5])
    assert checker.best_weights["score"] == 1


def test_noise_alone_seldom_stops_a_run_but_a_real_fall_does():
    level = [len(follow([0.7] * 10, seed).history) < 10 for seed in range(30)]
    fallen = [len(follow([0.8] * 3 + [0.6] * 7, seed).history) for seed in range(5)]
    assert sum(level) <= 2
    assert all(4 <= checks <= 6 for checks in fallen)


def test_a_check_is_made_once_even_across_a_save():
    model = Dial()
    validation = Validation(torch.randn(500, 1), metric=reading, checks=5)
    first, second = validator(validation, model), validator(validation, model)
    model.turn(0.5)
    score = first.check(2)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert first.check(2) == second.check(2) == score
    assert (second.history, second.best_weights) == (first.history, first.best_weights)
    with pytest.raises(hg.SettingError, match="No validation check"):
        first.check(3)


class Rows(Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return torch.full((4,), float(index))


def splits(first, second):
    """Every way to take two ranges of one data set."""
    x, y = separable(100)
    for source in (TensorDataset(x, y), Rows()):
        yield Subset(source, first), Subset(source, second)
    for rows in (x, x.numpy(), [{"x": row} for row in x]):
        yield rows[first.start : first.stop], rows[second.start : second.stop]


def test_one_shared_example_is_refused_and_a_clean_split_is_not():
    for training, held_out in splits(range(70), range(70, 100)):
        refuse_overlap(Population(held_out), Population(training))
    for training, held_out in [*splits(range(71), range(70, 100)), (same := Rows(), same)]:
        with pytest.raises(hg.DataError, match="holds examples of the training data"):
            refuse_overlap(Population(held_out), Population(training))


def test_copied_rows_are_refused_but_natural_duplicates_pass():
    x, y = separable()
    with pytest.raises(hg.DataError, match="holds examples of the training data"):
        refuse_overlap(Population((x[:30].clone(), y[:30].clone())), Population((x, y)))
    for width in (3, 9):
        refuse_overlap(*(Population(torch.randint(2, (count, width))) for count in (200, 1000)))
    with open_task("example:adult") as task:
        refuse_overlap(Population(task.test), Population(task.data))


def visits(patients):
    return {"x": torch.randn(len(patients), 4), "patient": torch.tensor(patients)}


def test_the_field_of_units_carries_over_and_a_shared_unit_is_refused():
    training = Population(visits([1, 1, 2, 3]), "patient")
    checker = validator(Validation(visits([4, 4, 5]), metric=reading), Dial(), training)
    assert checker.public == ("the number of units in the validation data, 2",)
    for units in (None, ["3", "4"]):
        with pytest.raises(hg.DataError, match="Some 'patient' is in both"):
            validator(Validation(visits([3, 4]), units=units, metric=reading), Dial(), training)


@pytest.mark.parametrize(
    ("settings", "training_units", "message"),
    [
        ({}, range(200), "needs ids too"),
        ({"units": range(200)}, None, "one kind of unit"),
        ({"metric": lambda model, batch: -classification_loss(model, batch)}, None, "Declare its range"),
        ({"metric": "accuracy"}, None, "must be a function"),
        ({"data": torch.randn(5, 4)}, None, "Give another score"),
        ({"data": torch.randn(0, 4)}, None, "is empty"),
        ({"checks": 0}, None, "checks must be"),
        ({"patience": 0.5}, None, "patience must be"),
        ({"share": 1}, None, "share must be"),
        ({"public": "no"}, None, "True or False"),
    ],
)
def test_mistakes_are_refused_before_any_step(settings, training_units, message):
    with pytest.raises(hg.HushgradError, match=message):
        validator(Validation(**{"data": separable(), **settings}), training=Population(separable(), training_units))


def test_scores_that_would_be_mostly_noise_draw_a_warning():
    with pytest.warns(hg.UtilityWarning, match="fewer checks"):
        validator(Validation(separable(50)))
