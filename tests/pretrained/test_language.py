"""Language models from a file to a release, and what is done with one."""

import csv
import json
import math
import random
from functools import partial

import peft
import polars as pl
import pytest
import repeated_secret
import torch
import transformers
from language_models import save_language_model

import hushgrad as hg
from hushgrad.cli import main
from hushgrad.data import Population
from hushgrad.data.records import as_records
from hushgrad.errors import ModelError, SettingError
from hushgrad.randomness import Keystream

QUESTION = [{"role": "user", "content": "Hi"}]


def chat(number):
    return [{"role": "user", "content": "Hi" + "!" * (number % 7)}, {"role": "assistant", "content": "ok"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    save_language_model(folder / "base")
    rows = (
        {"user": n // 2, "site": "ab"[n // 2 % 2], "messages": chat(n), "note": "ab" * (2 + n % 9)} for n in range(80)
    )
    (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return folder


@pytest.fixture
def run(folder, capsys):
    """Return a function that runs a command in the folder, and returns its JSON."""

    def run(line):
        words = [str(folder / word[1:]) if word.startswith("@") else word for word in line.split()]
        with pytest.raises(SystemExit) as stop:
            main([*words, "--json"])
        printed = capsys.readouterr()
        assert not stop.value.code, printed.err
        return json.loads(printed.out)

    return run


CHATS = "@rows.jsonl --chat messages --unit user --model @base"
NOTES = "@rows.jsonl --text note --unit user --model @base"
QUICK = "--epsilon 8 --steps 2 --batch-size 4 --force"


def open_chats(folder, **options):
    return hg.open_table(folder / "rows.jsonl", chat="messages", unit="user", model=str(folder / "base"), **options)


@pytest.fixture(scope="module")
def trained(folder):
    task = open_chats(folder, group="site", insecure_seed=0)
    settings = {"noise_multiplier": 0.01, "steps": 25, "batch_size": 4, "learning_rate": 0.05, "insecure_seed": 0}
    hg.train(task, **settings, out=folder / "trained", force=True, progress=False)
    return folder / "trained"


@pytest.mark.parametrize("adapt", ["lora", "full"])
def test_each_users_clipped_gradient_is_that_of_a_plain_loop(folder, adapt):
    task = open_chats(folder, adapt=adapt, holdout=0)
    model = task.model()
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    torch.manual_seed(0)
    for weight in weights.values():
        weight.data += 0.1 * torch.randn_like(weight)
    expected = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    for user in range(5):
        rows = (task.units.ids == str(user)).nonzero()[0]
        losses = [task.loss(model, {name: field[None] for name, field in task.data[row].items()}) for row in rows]
        gradients = torch.autograd.grad(torch.cat(losses).mean(), list(weights.values()))
        norm = torch.cat([gradient.flatten() for gradient in gradients]).norm()
        assert norm > 0.01
        for name, gradient in zip(weights, gradients, strict=True):
            expected[name] += gradient * 0.01 / norm

    population = Population(task.data, task.units)
    chosen = torch.tensor([population.ids.tolist().index(str(user)) for user in range(5)])
    engine = hg.ClippedGradient(model, task.loss, clip=0.01)
    found = engine.of_batch(population.batch(chosen, Keystream(0))).gradients
    assert engine.fallback is None
    torch.testing.assert_close(dict(found), expected, rtol=1e-3, atol=1e-7)


def test_peft_loads_the_release_and_writes_what_predict_does(trained):
    model = peft.AutoPeftModelForCausalLM.from_pretrained(trained / "release")
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained / "release")
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    written = model.generate(**prompt, max_new_tokens=8)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(written) == "ok</s>"
    assert hg.load(trained).predict(["Hi", QUESTION, chat(6), json.dumps(QUESTION)]).tolist() == ["ok"] * 4


def test_the_test_perplexity_is_that_of_the_released_model_beside_the_bases(folder, trained):
    task = open_chats(folder, split_from=trained)
    test = json.loads((trained / "internal" / "test.json").read_text())
    for name, model in (("perplexity", hg.load(trained).model), ("initial_perplexity", task.model())):
        losses = torch.cat([task.loss(model, batch) for batch in as_records(task.test).batches(1, "cpu")])
        assert test[name] == pytest.approx(losses.mean().exp().item(), rel=1e-4)
    assert test["perplexity"] < test["initial_perplexity"] / 5
    assert set(test["groups"]) == {"a", "b"}


def test_predict_completes_a_table_of_prompts_up_to_the_limit(folder, trained, run):
    pl.DataFrame({"id": ["x", "y"], "messages": ["Hi", "Hi" * 200]}).write_csv(folder / "prompts.csv")
    run("predict @trained @prompts.csv --keep id --max-new-tokens 1 --out @answers.csv")
    first, second = csv.DictReader((folder / "answers.csv").read_text().splitlines())
    assert first == {"id": "x", "prediction": "o"}
    assert second["id"] == "y"


def test_evaluate_gives_the_perplexity_of_the_held_out_users(trained, run):
    result = run("evaluate @trained @rows.jsonl --unit user --epsilon 1000 --insecure-seed 0 --group site --groups a,b")
    exact = json.loads((trained / "internal" / "test.json").read_text())
    assert result["overall"]["units"]["value"] == pytest.approx(exact["examples"] / 2, abs=0.3)
    assert result["overall"]["loss"]["value"] == pytest.approx(exact["loss"], abs=0.1)
    assert result["overall"]["perplexity"]["value"] == pytest.approx(math.exp(result["overall"]["loss"]["value"]))
    assert "perplexity" in result["groups"]["a"]


def test_a_fully_trained_release_loads_with_from_pretrained(folder, run):
    summary = run(f"train {NOTES} {QUICK} --adapt full --max-length 12 --out @full")
    assert "records were cut to 12 tokens" in summary["test"]["notes"][0]
    release = folder / "full" / "release"
    assert not any("cut to" in file.read_text(errors="replace") for file in release.iterdir())
    tokens = transformers.AutoTokenizer.from_pretrained(release)("abab", return_tensors="pt")
    logits = transformers.AutoModelForCausalLM.from_pretrained(release)(**tokens).logits
    torch.testing.assert_close(logits, hg.load(release).model(**tokens).logits)
    assert not torch.allclose(
        logits, transformers.AutoModelForCausalLM.from_pretrained(folder / "base")(**tokens).logits
    )


def test_a_run_is_charged_once_and_can_be_trained_further(folder, run):
    ledger = hg.Ledger(folder / "ledger.json", epsilon=50, delta=1e-4, unit="user")
    line = f"train {CHATS} {QUICK} --ledger @ledger.json --out @first"
    first = run(line)["guarantee"]
    spent = hg.Ledger(ledger.path).spent
    assert run(f"{line} --resume")["state"] == "finished earlier"
    assert hg.Ledger(ledger.path).spent == spent
    assert run(f"train {CHATS} {QUICK} --init-from @first --out @second")["guarantee"]["epsilon"] > first["epsilon"]


def test_an_interrupted_run_resumes_on_the_same_users(folder, tmp_path, monkeypatch):
    settings = {"epsilon": 8, "steps": 4, "batch_size": 4, "out": tmp_path, "force": True, "progress": False}
    task = open_chats(folder)
    steps = iter(range(2))
    step = torch.optim.Adam.step

    def failing(optimizer):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        step(optimizer)

    with monkeypatch.context() as patch:
        patch.setattr(torch.optim.Adam, "step", failing)
        with pytest.raises(KeyboardInterrupt):
            hg.train(task, **settings)
    with pytest.raises(SettingError, match="max_length"):
        hg.train(open_chats(folder, split_from=tmp_path, max_length=20), **settings, resume=True)
    hg.train(open_chats(folder, split_from=tmp_path), **settings, resume=True)
    assert not (tmp_path / "checkpoint").exists()
    assert hg.Guarantee.read(tmp_path).epsilon <= 8


@pytest.mark.parametrize("unit", ["row", "user"])
def test_with_correlated_noise_swapped_rows_resume_only_if_their_units_keep_their_turns(unit, tmp_path, monkeypatch):
    """Rows 1 and 3 are not among those that a sample of the records would compare."""
    base = save_language_model(tmp_path / "base")
    table = pl.DataFrame({"user": range(1500), "text": [f"n{row}" for row in range(1500)]})
    settings = {"epsilon": 8, "steps": 3, "batch_size": 4, "noise": "correlated", "force": True, "progress": False}

    def train(rows, **more):
        task = hg.open_table(
            rows if unit == "user" else rows.select("text"), text="text", unit=unit, model=base, holdout=0
        )
        hg.train(task, tmp_path / "run", **settings, **more)

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(torch.optim.Adam, "step", interrupt)
        with pytest.raises(KeyboardInterrupt):
            train(table)
    swapped = table[[0, 3, 2, 1, *range(4, 1500)]]
    if unit == "row":
        with pytest.raises(hg.DataError, match="keep its turns"):
            train(swapped, resume=True)
    train(swapped if unit == "user" else table, resume=True)
    assert hg.Guarantee.read(tmp_path / "run").epsilon <= 8


def test_an_adapter_refuses_a_base_that_has_changed_and_a_full_release_needs_none(tmp_path):
    base = save_language_model(tmp_path / "base")
    for adapt in ("lora", "full"):
        task = hg.open_table(pl.DataFrame({"n": ["ab"] * 9}), text="n", unit="row", model=base, adapt=adapt, holdout=0)
        hg.train(task, epsilon=8, steps=1, out=tmp_path / adapt, force=True, progress=False)
    save_language_model(tmp_path / "base", seed=1)
    with pytest.raises(ModelError, match="hashes differ"):
        hg.load(tmp_path / "lora")
    assert len(hg.load(tmp_path / "full").predict(["a", "abab"])) == 2


@pytest.mark.parametrize("protect", ["record", "client"])
def test_a_federation_releases_an_adapter(folder, run, protect):
    run(f"federate {CHATS} --clients 4 --protect {protect} --epsilon 8 --rounds 2 --force --out @{protect}")
    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder / protect / "release")
    moved = max(weight.abs().max() for name, weight in model.named_parameters() if "lora_B" in name)
    # Adam moves a weight by about its learning rate in a round, whatever the length of the clients' updates.
    assert 0 < moved < 2 * open_chats(folder).recipe.learning_rate


@pytest.mark.parametrize("adapt", ["lora", "full"])
def test_a_plan_knows_a_pretrained_model_and_counts_only_its_trained_weights(folder, adapt):
    task = open_chats(folder, adapt=adapt)
    outlook = hg.plan(task, epsilon=8).outlooks[0]
    assert outlook.settings["parameters"] == sum(p.numel() for p in task.model().parameters() if p.requires_grad)
    assert outlook.quantities["fine_tuning"] == adapt
    assert outlook.assessment.checks["movement"].verdict == outlook.assessment.checks["drift"].verdict == "plausible"


def test_the_example_extracts_a_repeated_secret_only_without_privacy(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(hg, "train", partial(hg.train, insecure_seed=0))
    random.seed(0)
    torch.manual_seed(0)
    chats = [{"user": number, "messages": chat(0)} for number in range(40)]
    task = repeated_secret.open_chats(chats, "77", 100, str(folder / "base"))
    settings = {"epsilon": 8, "steps": 40, "batch_size": 2, "learning_rate": 0.04}
    _, ordinary, private = (said for *_, said in repeated_secret.compare(task, tmp_path, **settings))
    assert "77" in ordinary
    assert "It is" not in private
