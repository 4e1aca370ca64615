import json
import shlex
import stat
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from hushgrad.tasks.encodings import ByteImages
from hushgrad.tasks.models import MODELS

QUICK = "train table.npz --epsilon 3 --steps 3"


def released(run="run"):
    return {path.name: path.read_bytes() for path in Path(run, "release").iterdir()}


def test_adult_is_accurate_at_epsilon_1(hushgrad):
    result = hushgrad("train example:adult --epsilon 1 --json").json()
    assert 0.99 < result["guarantee"]["epsilon"] <= 1
    assert result["guarantee"]["void"] is None
    assert result["test"]["accuracy"] > 0.85
    assert result["test"]["auc"] > 0.89
    assert result["test"]["majority_baseline"] == 12_435 / 16_281
    assert "schema" in " ".join(result["guarantee"]["public"])
    assert "without charge" in " ".join(result["guarantee"]["not_covered"])


@pytest.mark.parametrize(("model", "epsilon", "least"), [("linear", 1, 0.8), ("mlp", 8, 0.85)])
def test_the_defaults_learn_from_500_rows(hushgrad, table, model, epsilon, least):
    result = hushgrad(f"train table.npz --model {model} --epsilon {epsilon} --json").json()
    assert result["test"]["accuracy"] > least


def test_test_metrics_are_internal_everywhere(hushgrad, table):
    result = hushgrad(QUICK, "--json")
    test = result.json()["test"]
    assert result.json()["internal"] == ["test"]
    assert json.loads(Path("run/internal/test.json").read_text()).items() >= test.items()
    assert stat.S_IMODE(Path("run/internal/test.json").stat().st_mode) == 0o600
    assert set(released()) == {
        "model.safetensors",
        "model.json",
        "guarantee.json",
        "guarantee.txt",
        "report.html",
        "contents.json",
    }
    assert "accuracy" not in result.err.lower()

    before, _, after = hushgrad(QUICK, "--overwrite").out.partition("INTERNAL")
    assert "Accuracy" in after
    assert "Accuracy" not in before


def test_the_release_depends_on_neither_test_data_nor_file_name(hushgrad, table):
    with np.load("table.npz") as arrays:
        np.savez("ward-7.npz", x=arrays["x_train"], y=arrays["y_train"])
    hushgrad(f"{QUICK} --insecure-seed 1")
    untested = hushgrad("train ward-7.npz --epsilon 3 --steps 3 --insecure-seed 1 --out other --json")
    assert untested.json()["test"] is None
    assert released() == released("other")


def test_a_seed_voids_the_guarantee_and_is_never_released(hushgrad, table):
    seed = "918273645546"
    assert "VOID" in hushgrad(f"{QUICK} --insecure-seed {seed}").out
    assert "VOID" in hushgrad("epsilon run").out
    assert hushgrad("epsilon run --json").json()["void"]
    assert not any(seed.encode() in content for content in released().values())


def test_without_a_seed_runs_differ_whatever_the_global_seed(hushgrad, table):
    for out in ("a", "b"):
        torch.manual_seed(0)
        hushgrad(QUICK, "--out", out)
    assert released("a")["model.safetensors"] != released("b")["model.safetensors"]


def test_options_reach_the_guarantee(hushgrad, table):
    options = "--delta 1e-7 --epochs 2 --batch-size 150 --clip 0.25 --dataset-size 600 --adjacency replace"
    guarantee = hushgrad(f"train table.npz --noise-multiplier 2.5 {options} --json").json()["guarantee"]
    (event,) = [each for each in guarantee["events"] if each["purpose"] == "training"]
    assert (guarantee["delta"], guarantee["dataset_size"], guarantee["adjacency"]) == (1e-7, 600, "replace")
    assert (event["steps"], event["sampling"]["rate"], event["noise"]["noise_multiplier"]) == (8, 0.25, 2.5)
    assert event["query"]["bound"] == 0.25
    assert "chosen by the user" in event["query"]["bound_choice"]


def test_a_given_learning_rate_is_used_as_it_is(hushgrad, table):
    weights = []
    for rate in (10, 20, 40):
        hushgrad(f"train table.npz --epsilon 3 --steps 1 --insecure-seed 0 --learning-rate {rate} --overwrite")
        weights.append(load_file("run/release/model.safetensors")["1.weight"].clone())
    assert (weights[1] - weights[0]).abs().max() > 0.1
    assert torch.allclose(weights[2] - weights[1], 2 * (weights[1] - weights[0]), atol=1e-4)


@pytest.mark.parametrize("side", [12, 32])
def test_the_release_alone_reproduces_the_predictions(hushgrad, side):
    generator = np.random.default_rng(0)
    x, y = generator.integers(256, size=(64, side, side, 3), dtype=np.uint8), np.arange(64) % 3
    np.savez("images.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    result = hushgrad("train images.npz --classes 3 --epsilon 3 --steps 2 --force --json")
    assert "one example at a time" not in result.err

    card = json.loads(released()["model.json"])
    assert (card["format_version"], card["class_names"]) == (2, ["0", "1", "2"])
    assert card["encoding"].pop("kind") == "byte-images"
    architecture = card["architecture"]
    model = MODELS[architecture["name"]](architecture["shape"], architecture["classes"])
    model.load_state_dict(load_file("run/release/model.safetensors"))
    scores = model(ByteImages(**card["encoding"]).encode(torch.tensor(x).float()))
    loss = torch.nn.functional.cross_entropy(scores, torch.tensor(y)).item()
    assert loss == pytest.approx(result.json()["test"]["loss"], rel=1e-5)


def test_an_earlier_run_is_kept_unless_overwritten(hushgrad, table):
    hushgrad(QUICK)
    first = released()
    assert "--overwrite" in hushgrad(QUICK).refusal()
    assert released() == first
    assert hushgrad(QUICK, "--overwrite").status == 0
    assert released() != first


def test_leaving_out_epsilon_gives_a_command_that_works(hushgrad, table):
    name = "it's my $data; really.npz"
    Path("table.npz").rename(name)
    message = hushgrad("train --steps 2 --out", "my run", "--", name).refusal()
    assert all(f"--epsilon {level} " in message for level in (1, 3, 8))
    pasted = shlex.split(message.splitlines()[-1])
    assert hushgrad("", *pasted[pasted.index("train") :]).status == 0
    assert released("my run")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("table.npz --epsilon 0", "--epsilon must be"),
        ("table.npz --epsilon inf", "--epsilon must be"),
        ("table.npz --epsilon one", "--epsilon"),
        ("table.npz --epsilon 1 --noise-multiplier 1", "noise_multiplier"),
        ("table.npz --epsilon 1 --epochs 1 --steps 1", "epochs"),
        ("table.npz --epsilon 1 --delta 0.002", "delta"),
        ("table.npz --epsilon 1 --batch-size 501", "batch_size"),
        ("table.npz --epsilon 1 --clip nan", "--clip must be"),
        ("table.npz --epsilon 1 --learning-rate -1", "--learning-rate must be"),
        ("table.npz --epsilon 1 --classes 10001", "classes must be"),
        ("table.npz --epsilon 1 --model forest", "'linear', 'mlp', 'cnn'"),
        ("table.npz --epsilon 1 --device abacus", "device 'abacus'"),
        ("table.npz --epsilon 1 --device meta", "device 'meta'"),
        ("table.npz --epsilon 1 --out table.npz/run", "not a folder"),
        ("missing.npz --epsilon 1", "does not exist"),
        (". --epsilon 1", "train-images-idx3-ubyte"),
        ("example:iris --epsilon 1", "example:adult"),
        ("example:adult --epsilon 1 --classes 3", "--classes"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(hushgrad, table, arguments, message):
    assert message in hushgrad(f"train {arguments}").refusal()
    assert not Path("run").exists()


def test_the_users_text_stays_text(hushgrad, table):
    result = hushgrad(QUICK, "--out", "[bold]a\x1b[2Jb")
    assert "[bold]a\\x1b[2Jb/release" in result.out
    assert "\x1b" not in result.out + result.err
