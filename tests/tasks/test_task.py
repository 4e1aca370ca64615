import math
import threading
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import hushgrad as hg
from hushgrad.data import Population
from hushgrad.tasks import Recipe, Settings, partition, train_task
from hushgrad.tasks.evaluation import evaluate
from hushgrad.training.finishing import ask_about


def cross_entropy(model, batch, reduction="none"):
    return F.cross_entropy(model(batch[0]), batch[1], reduction=reduction)


def identity():
    model = nn.Linear(2, 2, bias=False)
    nn.init.eye_(model.weight)
    return model


# Margins for class 1: the positives have 2, 1 and -1, and the negatives 1 and -3.
TEST = torch.tensor([[0.0, 2], [0, 1], [0, -1], [0, 1], [0, -3]]), torch.tensor([1, 1, 1, 0, 0])
TASK = hg.Task(identity, lambda p: torch.optim.SGD(p, lr=0.1), TEST, cross_entropy, TEST)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("model", identity()),
        ("model", nn.Linear),
        ("optimizer", torch.optim.SGD(identity().parameters())),
        ("optimizer", lambda: None),
        ("loss", nn.CrossEntropyLoss()),
        ("loss", lambda model, x, y: None),
        ("scores", "accuracy"),
        ("recipe", {"epochs": 3}),
        ("provenance", "random"),
        ("description", {"mean": torch.zeros(1)}),
    ],
)
def test_a_wrong_field_is_refused_by_name(field, value):
    with pytest.raises(hg.SettingError, match=f"^{field} must be"):
        replace(TASK, **{field: value})


@pytest.mark.parametrize("wrong", [{"model": lambda: None}, {"optimizer": lambda parameters: None}])
def test_a_factory_that_returns_nothing_is_refused(wrong):
    with pytest.raises(hg.ModelError, match="must return"):
        replace(TASK, **wrong).build()


def test_printing_a_task_shows_no_data():
    assert "tensor" not in repr(TASK)


@pytest.mark.parametrize(
    "wrong",
    [{"epochs": math.nan}, {"batch_size": 0}, {"clip": -1}, {"momentum": 1}, {"schedule": "cosine"}],
)
def test_a_wrong_recipe_is_refused_by_name(wrong):
    with pytest.raises(hg.SettingError, match=f"^{next(iter(wrong))} must be"):
        Recipe(**wrong)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_metrics_match_a_hand_count(reduction):
    task = replace(TASK, loss=lambda model, batch: cross_entropy(model, batch, reduction))
    loss = sum(math.log1p(math.exp(-margin)) for margin in (2, 1, -1, -1, 3)) / 5
    expected = {"examples": 5, "loss": loss, "accuracy": 3 / 5, "majority_baseline": 3 / 5, "auc": 4.5 / 6}
    metrics = evaluate(task, identity())
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def test_metrics_that_do_not_exist_are_none():
    assert evaluate(replace(TASK, test=(TEST[0][:3], TEST[1][:3])), identity())["auc"] is None
    broken = identity()
    nn.init.constant_(broken.weight, math.nan)
    metrics = evaluate(TASK, broken)
    assert (metrics["loss"], metrics["auc"], metrics["accuracy"]) == (None, None, 0)


def test_other_batches_get_an_accuracy_only_through_scores():
    task = replace(
        TASK,
        test={"x": TEST[0], "y": TEST[1]},
        loss=lambda model, batch: cross_entropy(model, (batch["x"], batch["y"])),
    )
    assert evaluate(task, identity())["accuracy"] is None
    scored = replace(task, scores=lambda model, batch: (model(batch["x"]), batch["y"]))
    assert evaluate(scored, identity())["accuracy"] == 3 / 5
    with pytest.raises(hg.ModelError, match="scores must return"):
        evaluate(replace(task, scores=lambda model, batch: (batch["y"], batch["y"])), identity())


def test_test_data_cannot_reach_the_release_through_a_buffer(tmp_path):
    class Remembers(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.register_buffer("seen", torch.zeros(2))

        def forward(self, x):
            if not self.training:
                self.seen.copy_(x[0])
            return super().forward(x)

    settings = Settings(epsilon=3, steps=2)
    outcome = train_task(replace(TASK, model=Remembers), settings, tmp_path, force=True, progress=False)
    assert outcome.test["examples"] == 5
    assert load_file(tmp_path / "release" / "model.safetensors")["seen"].tolist() == [0, 0]


def hooked_model():
    """Its hook refers to this very model, even in a copy."""
    model = nn.Linear(2, 2)
    model.register_buffer("seen", torch.zeros(2))

    def remember(module, inputs):
        if not module.training:
            model.seen.copy_(inputs[0][0])

    model.register_forward_pre_hook(remember)
    return model


def test_test_data_cannot_reach_the_release_through_a_hook(tmp_path):
    train_task(replace(TASK, model=hooked_model), Settings(epsilon=3, steps=2), tmp_path, force=True, progress=False)
    assert load_file(tmp_path / "release" / "model.safetensors")["seen"].tolist() == [0, 0]


def test_test_data_is_not_kept_by_a_module_that_the_loss_calls(tmp_path):
    other = hooked_model().eval()

    def loss(model, batch):
        return cross_entropy(model if model.training else other, batch)

    train_task(replace(TASK, loss=loss), Settings(epsilon=3, steps=2), tmp_path, force=True, progress=False)
    assert not other.seen.any()


def test_a_partition_by_label_leaves_no_record_in_a_shared_module():
    model = hooked_model()
    task = replace(TASK, model=lambda: model, scores=lambda model, batch: (model(batch[0]), batch[1]))
    assert partition._labels(task, Population(task.data).records).tolist() == TEST[1].tolist()
    assert not model.seen.any()


def test_a_finishing_query_leaves_no_record_in_the_model_through_a_hook():
    model = hooked_model()
    assert ask_about(model, lambda _, copied: {"rows": len(copied(torch.ones(3, 2)))}, None) == {"rows": 3}
    assert not model.seen.any()


def test_a_model_that_cannot_be_copied_never_meets_test_data(tmp_path):
    model = identity()
    model.lock = threading.Lock()
    with pytest.raises(hg.ModelError, match="no test data"):
        train_task(replace(TASK, model=lambda: model), Settings(epsilon=3), tmp_path, force=True, progress=False)


def test_test_data_that_cannot_be_scored_fails_before_training(tmp_path):
    model = identity()
    task = replace(TASK, model=lambda: model, test=(TEST[0], TEST[1] + 1))
    with pytest.raises(IndexError):
        train_task(task, Settings(epsilon=3), tmp_path, force=True, progress=False)
    assert torch.equal(model.weight, torch.eye(2))


@pytest.mark.filterwarnings("ignore::hushgrad.UtilityWarning")
@pytest.mark.parametrize("schedule", ["constant", "linear"])
def test_noise_moves_a_weight_by_the_recipes_drift(tmp_path, schedule):
    model = nn.Linear(2000, 2, bias=False)
    nn.init.zeros_(model.weight)
    recipe = Recipe(learning_rate=100, momentum=0.5, drift=0.2, schedule=schedule)
    # Inputs of zero give no gradient, so all that moves the weights is noise.
    task = hg.Task(lambda: model, torch.optim.SGD, (torch.zeros(5, 2000), TEST[1]), cross_entropy, recipe=recipe)
    train_task(task, Settings(epsilon=1, steps=60, clip=3), tmp_path, force=True, progress=False)
    assert model.weight.std().item() == pytest.approx(0.2, rel=0.1)


def test_with_a_declared_size_the_true_one_changes_nothing_released(tmp_path):
    recipe = Recipe(epochs=1, batch_share=1 / 8, learning_rate=100, drift=0.1, schedule="linear")
    released = []
    for rows in (64, 81):
        data = torch.ones(rows, 2), torch.zeros(rows, dtype=torch.long)
        optimizers = []

        def optimizer(parameters, optimizers=optimizers):
            optimizers.append(torch.optim.SGD(parameters))
            return optimizers[0]

        task = replace(TASK, data=data, optimizer=optimizer, recipe=recipe)
        outcome = train_task(
            task, Settings(epsilon=1, dataset_size=72), tmp_path / str(rows), force=True, progress=False
        )
        guarantee = replace(outcome.guarantee, weights_sha256=None, run_id=None)
        released.append((guarantee, optimizers[0].param_groups[0]["initial_lr"]))
    assert released[0] == released[1]
