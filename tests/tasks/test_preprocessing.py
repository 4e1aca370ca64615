import json
import shutil
import stat
import warnings
from dataclasses import replace

import pytest
import torch
from learning import Decisions, Vocabulary, learning_task, rows

import hushgrad as hg
from hushgrad.tasks import Settings, fit_preprocessor, train_task
from hushgrad.tasks.federation import FederatedSettings, federate_task
from hushgrad.tasks.pipeline import prepare

SETTINGS = Settings(epsilon=3)


class Stalling(Vocabulary):
    def apply(self, task, learned):
        return replace(super().apply(task, learned), recipe=replace(task.recipe, learning_rate=1e-9))


def train(task, out, **settings):
    options = {name: settings.pop(name) for name in ("resume", "force") if name in settings}
    return train_task(task, replace(SETTINGS, **settings), out, progress=False, **options)


def described(out):
    return json.loads((out / "release" / "model.json").read_text())


def ledger_in(folder):
    return hg.Ledger(folder / "ledger.json", epsilon=20, delta=1e-5)


@pytest.mark.parametrize("settings", [{}, {"validate": True}, {"dataset_size": 1300}, {"adjacency": "replace"}])
def test_the_release_holds_what_was_learned_and_its_epsilon_covers_it(tmp_path, settings):
    task = learning_task(internal={"key": "kept secret"})
    outcome = train(task, tmp_path, **settings)
    assert 2.99 < outcome.guarantee.epsilon <= 3
    assert [event.purpose for event in outcome.guarantee.events][-2:] == ["preprocessing", "finishing"]
    assert described(tmp_path)["words"] == ["w0", "w1", "w2"]
    assert sum(described(tmp_path)["decisions"]) == pytest.approx(1200, abs=120)
    assert task.finishing.asked == [None]
    assert not any(
        b"w777" in (text := file.read_bytes()) or b"kept secret" in text for file in tmp_path.glob("release/*")
    )
    assert json.loads((tmp_path / "internal" / "task.json").read_text())["key"] == "kept secret"
    assert not (tmp_path / "checkpoint").exists()


def test_the_test_data_does_not_reach_the_release(tmp_path):
    for seed in (1, 2):
        train(learning_task(test=rows(50 * seed, seed)), tmp_path / str(seed), insecure_seed=0)
    first, second = ({f.name: f.read_bytes() for f in tmp_path.glob(f"{seed}/release/*")} for seed in (1, 2))
    assert first == second


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"epsilon": 1e-3}, "hopeless.*Nothing was spent"),
        ({"epsilon": 30}, "ledger"),
        ({"batch_size": 5000}, "batch_size"),
        ({"moving_average": 2}, "moving_average"),
        ({"parallel": "both"}, "parallel"),
        ({"init_from": "nowhere"}, "init_from cannot be used"),
    ],
)
def test_a_refusal_on_public_grounds_comes_before_any_query(tmp_path, settings, cause):
    task, ledger = learning_task(), ledger_in(tmp_path)
    with pytest.raises(hg.HushgradError, match=cause):
        train(task, tmp_path / "run", ledger=ledger, **settings)
    assert (task.preprocessing.asked, ledger.entries) == ([], ())


def test_validation_on_the_training_data_is_refused_before_any_query():
    task = learning_task(test=rows(500, 0), units=torch.arange(1200), test_units=torch.arange(500))
    with pytest.raises(hg.DataError, match="in both"):
        prepare(task, replace(SETTINGS, validate=True))
    assert task.preprocessing.asked == []


def test_validation_of_what_turns_out_to_be_no_classifier_scores_its_loss():
    class Regressing(Vocabulary):
        def apply(self, task, learned):
            found = super().apply(task, learned)
            return replace(found, data=(found.data[0], task.data[1]), test=(found.test[0], task.test[1]))

    def loss(model, batch):
        return (model(batch[0]) - batch[1]).square().mean(1)

    task = replace(learning_task(vocabulary=Regressing), loss=loss)
    run = prepare(task, Settings(epsilon=100, validate=True, learning_rate=0.5, insecure_seed=0))
    best = next(check for check in run.training.fit(progress=False).validation if check["best"])
    assert best["score"] == pytest.approx(loss(run.model, run.task.test).clamp(max=5).mean().item(), abs=0.1)


def test_an_error_that_may_tell_of_the_answers_costs_the_preprocessing_alone(tmp_path):
    class Failing(Vocabulary):
        def apply(self, task, learned):
            raise hg.DataError(f"Only {len(learned['words'])} words are common.")

    ledger = ledger_in(tmp_path)
    with pytest.raises(hg.DataError, match=r"Only 3 words.*the ledger was charged"):
        train(learning_task(vocabulary=Failing), tmp_path / "run", ledger=ledger)
    (entry,) = ledger.entries
    assert [event["purpose"] for event in entry.events] == ["preprocessing"]
    assert ledger.spent < 1.3


def test_a_warning_about_the_answers_waits_for_the_charge_and_refuses_nothing(tmp_path):
    ledger, seen = ledger_in(tmp_path), []
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: seen.append(("hopeless" in str(message), len(ledger.entries)))
        assert train(learning_task(vocabulary=Stalling), tmp_path / "run", ledger=ledger).state == "trained"
    assert seen == [(True, 1)]
    assert len(ledger.entries) == 1


def test_a_run_that_has_paid_is_not_refused_as_hopeless_when_it_resumes(tmp_path):
    with pytest.warns(hg.UtilityWarning, match="hopeless"), pytest.raises(RuntimeError):
        train(learning_task(vocabulary=Stalling, scores=lambda model, batch: model(batch[0].T)), tmp_path)
    assert train(learning_task(vocabulary=Stalling), tmp_path, resume=True).state == "trained"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda task: {"recipe": hg.Recipe(epochs=9, batch_size=300)}, "fixed before"),
        (lambda task: {"data": tuple(part[1:] for part in task.data)}, "keep the task's rows"),
        (lambda task: {"units": torch.arange(1200)}, "keep the task's rows"),
        (lambda task: {"finishing": Decisions()}, "before preprocessing"),
    ],
)
def test_what_was_learned_cannot_change_the_plan(change, cause):
    class Changing(Vocabulary):
        def apply(self, task, learned):
            return replace(found := super().apply(task, learned), **change(found))

    with pytest.raises(hg.SettingError, match=cause):
        prepare(learning_task(vocabulary=Changing, finishing=None), SETTINGS)


def test_a_fitted_task_keeps_its_cost_and_its_terms():
    task = fit_preprocessor(learning_task(), SETTINGS)
    assert prepare(task, Settings(epsilon=5)).plan.reserves == task.fitted.reserves
    with pytest.raises(hg.SettingError, match=r"adjacency.*in its preprocessing"):
        prepare(task, Settings(epsilon=8, adjacency="replace"))
    with pytest.raises(hg.SettingError, match="insecure_seed"):
        prepare(fit_preprocessor(learning_task(), replace(SETTINGS, insecure_seed=0)), SETTINGS)


def test_a_ledger_takes_no_task_that_was_fitted_before_its_charge(tmp_path):
    task, settings = learning_task(), replace(SETTINGS, ledger=ledger_in(tmp_path))
    with pytest.raises(hg.SettingError, match="fit_preprocessor cannot charge a ledger"):
        fit_preprocessor(task, settings)
    assert task.preprocessing.asked == []
    with pytest.raises(hg.SettingError, match=r"ledger.*in its preprocessing"):
        prepare(fit_preprocessor(task, SETTINGS), settings)


def test_an_interrupted_run_resumes_with_what_it_learned_and_finishes_once(tmp_path, monkeypatch):
    def interrupted(run, **_):
        next(iter(run))
        raise KeyboardInterrupt

    task, ledger, out = learning_task(internal={"key": 1}), ledger_in(tmp_path), tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr(hg.PrivateTraining, "fit", interrupted)
        assert train(task, out, ledger=ledger).state == "interrupted"
    partial = described(out)
    assert "decisions" not in partial
    assert stat.S_IMODE((out / "checkpoint" / "task.json").stat().st_mode) == 0o600
    shutil.copytree(out, tmp_path / "copy")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Steps .* are skipped")
        train(task, out, ledger=ledger, resume=True)
        train(task, tmp_path / "copy", ledger=ledger, resume=True)
    assert described(out)["mean"] == described(tmp_path / "copy")["mean"] == partial["mean"]
    assert ("decisions" in described(out), "decisions" in described(tmp_path / "copy")) == (True, False)
    assert (len(task.preprocessing.asked), len(task.finishing.asked), len(ledger.entries)) == (1, 1, 1)


def test_a_run_that_stopped_early_finishes_once_and_its_checkpoint_keeps_the_answer(tmp_path):
    task = fit_preprocessor(learning_task(), SETTINGS)
    run = prepare(task, SETTINGS).training
    for step in run:
        if step.index == 0:
            run.save(tmp_path / "early")
        if step.index == 2:
            run.algorithm._checks_due = {4}
            run.algorithm._validate = lambda: (0.0, True)
    run.save(tmp_path / "last")
    assert (run.steps_taken, list(run.finishing)) == (4, ["decisions"])
    assert prepare(task, SETTINGS).training.load(tmp_path / "last").finishing == run.finishing
    with pytest.warns(hg.UtilityWarning, match="Steps 2 to 12 are skipped"):
        assert prepare(task, SETTINGS).training.load(tmp_path / "early").fit(progress=False).finishing == {}
    assert len(task.finishing.asked) == 1
    with pytest.raises(hg.SettingError, match="what preprocessing learned"):
        prepare(learning_task(), SETTINGS).training.load(tmp_path / "last")


def test_a_finishing_query_that_fails_is_not_repeated_and_loses_no_training(tmp_path):
    class Failing(Decisions):
        def finish(self, queries, task, model):
            return {**super().finish(queries, task, model), "odd": float("nan")}

    task = learning_task(finishing=Failing())
    with pytest.raises(hg.ModelError, match="JSON"):
        train(task, tmp_path)
    assert train(task, tmp_path, resume=True).test["accuracy"] > 0.7
    assert len(task.finishing.asked) == 1


def test_init_from_takes_over_the_earlier_encoding_and_its_cost(tmp_path):
    class Recalling(Vocabulary):
        def recall(self, description, weights):
            return {"words": description["words"], "mean": torch.tensor(description["mean"])}

    task = learning_task(vocabulary=Recalling)
    train(task, tmp_path / "first")
    later = train(task, tmp_path / "second", init_from=tmp_path / "first").guarantee
    assert described(tmp_path / "second")["mean"] == described(tmp_path / "first")["mean"]
    assert [event.purpose for event in later.events] == ["training", "finishing"]
    assert (later.epsilon, len(task.preprocessing.asked)) == (pytest.approx(6, abs=0.01), 1)


def test_a_federation_with_laplace_noise_takes_only_an_encoding_that_reads_no_data(tmp_path):
    class Fixed(Vocabulary):
        def unlearned(self):
            return {"words": ["w1"], "mean": torch.ones(2)}

    settings = FederatedSettings(clients=2, protect="client", trust="local", noise="laplace", epsilon=3, rounds=2)
    with pytest.raises(hg.SettingError, match="public --schema"):
        federate_task(learning_task(), settings, tmp_path, progress=False)
    task = learning_task(vocabulary=Fixed)
    with pytest.warns(hg.UtilityWarning, match="will not be calibrated"):
        federate_task(task, settings, tmp_path, progress=False, force=True)
    assert (described(tmp_path)["words"], task.preprocessing.asked, task.finishing.asked) == (["w1"], [], [])


def test_a_search_learns_once_finishes_once_and_is_charged_once(tmp_path):
    task, ledger = learning_task(internal={"key": 1}), ledger_in(tmp_path)
    found = hg.tune(
        task, {"learning_rate": [0.5, 2], "epochs": [1, 2]}, epsilon=6, trials=2, ledger=ledger, progress=False
    )
    found.release(tmp_path / "run")
    guarantee = hg.Guarantee.read(tmp_path / "run")
    assert [event.purpose for event in guarantee.search.beside] == ["preprocessing", "finishing"]
    assert 5.9 < guarantee.epsilon <= 6
    assert [entry.epsilon for entry in ledger.entries] == [guarantee.epsilon]
    assert (len(task.preprocessing.asked), len(task.finishing.asked)) == (1, 1)
    assert {"words", "decisions"} <= described(tmp_path / "run").keys()
    assert (tmp_path / "run" / "internal" / "task.json").exists()


def test_a_plan_shows_the_shares_and_asks_nothing_of_the_private_data():
    task, stand_in = learning_task(), learning_task(900, seed=5)
    forecast = hg.plan(task, epsilon=[3, 1], stand_in=stand_in, progress=False)
    assert task.preprocessing.asked == task.finishing.asked == []
    assert forecast.to_dict()["shares"] == {"preprocessing": 0.2, "finishing": 0.05}
    assert forecast.noise_multiplier == prepare(task, SETTINGS).plan.noise_multiplier
    assert forecast.outlooks[0].replanned(epsilon=1).plan.reserves == forecast.outlooks[1].plan.reserves


@pytest.mark.parametrize(
    ("analyse", "says"),
    [
        (lambda task: hg.study(task, epsilon=3, seeds=1, tune=False, compare=[], progress=False), "one encoding"),
        (
            lambda task: hg.instance_privacy(task, epsilon=3, runs=2, compare=False, progress=False),
            "other noised queries",
        ),
        (lambda task: hg.audit(task, epsilon=3, canaries=20, quick=True, progress=False), "training steps, which"),
        (lambda task: hg.tune(task, {"clip": [1, 2]}, epsilon=3, public=True, progress=False), "Best settings"),
    ],
)
def test_an_analysis_learns_once_and_says_what_it_leaves_out(analyse, says):
    task = learning_task(600)
    assert says in " ".join(str(analyse(task)).split())
    assert (len(task.preprocessing.asked), task.finishing.asked) == (1, [])
