"""Classifying and regressing on text and images, from the command line to a release that others can load."""

import json
from pathlib import Path

import numpy as np
import peft
import polars as pl
import pytest
import torch
import torch.nn.functional as F
import transformers
from encoders import reviews, save_image_encoder, save_photographs, save_text_encoder
from safetensors.torch import load_file

import hushgrad as hg
from hushgrad.pretrained import classifier

QUICK = "--epsilon 8 --epochs 3 --insecure-seed 0"


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_text_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    return save_image_encoder(tmp_path_factory.mktemp("resnet"))


@pytest.fixture
def text(tmp_path, bert):
    """Writes `reviews.csv`, and returns the arguments that open it."""
    reviews(1000).write_csv(tmp_path / "reviews.csv")
    return f"reviews.csv --text review --target mood --unit author --model {bert}"


def described(run="run"):
    return json.loads(Path(run, "release", "model.json").read_text())


def test_a_head_learns_from_text_and_its_release_holds_no_encoder(hushgrad, text, bert):
    result = hushgrad(f"train {text.replace(bert, save_text_encoder('bert'))} {QUICK} --json").json()
    assert result["test"]["accuracy"] > 0.95
    assert result["guarantee"]["unit"] == "author"
    assert [event["purpose"] for event in result["guarantee"]["events"]].count("preprocessing") == 1
    assert described()["base_model"]["sha256"] in result["guarantee"]["initial_weights"]
    assert {name.partition(".")[0] for name in load_file("run/release/model.safetensors")} == {"head", "whitening"}

    release = hg.load("run")
    assert release.predict(["a good good good", "the bad bad bad"]).tolist() == ["good", "bad"]
    assert release.predict_proba([]).shape == (0, 2)
    assert hushgrad("predict run reviews.csv --keep mood --out scored.csv").status == 0
    scored = pl.read_csv("scored.csv")
    assert (scored["prediction"] == scored["mood"]).mean() > 0.95
    assert "accuracy" in hushgrad("evaluate run reviews.csv --unit author --epsilon 8 --insecure-seed 0").out.lower()

    save_text_encoder("bert", seed=1)
    with pytest.raises(hg.ModelError, match="hashes differ"):
        hg.load("run")


def test_a_regression_uses_both_the_text_and_the_other_columns(hushgrad, bert):
    table = reviews(3000).with_columns(size=np.random.default_rng(1).uniform(0, 10, 3000))
    table = table.with_columns(price=pl.col("size") + 6 * (pl.col("mood") == "good")).drop("mood")
    table.write_ndjson("sales.jsonl")
    command = f"train sales.jsonl --text review --target price --unit author --model {bert} --epsilon 8 --epochs 10"
    # Either input alone explains about half of the variance.
    assert hushgrad(f"{command} --insecure-seed 0 --json").json()["test"]["r2"] > 0.8
    rows = [{"review": "a good good good", "size": 8}, {"review": "a bad bad bad", "size": 2}]
    assert hg.load("run").predict(rows) == pytest.approx([14, 2], abs=2)
    with pytest.raises(hg.DataError, match="needs 'size'"):
        hg.load("run").predict(["a good good good"])


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
@pytest.mark.parametrize("adapt", ["lora", "full"])
def test_a_tuned_encoder_loads_with_plain_calls_and_trains_further(hushgrad, text, bert, adapt):
    train = f"train {text} --adapt {adapt} --epsilon 8 --steps 6 --insecure-seed 0 --json"
    assert hushgrad(train).json()["test"]["accuracy"] > 0.9

    if adapt == "lora":
        network = peft.PeftModel.from_pretrained(transformers.AutoModel.from_pretrained(bert), "run/release")
    else:
        network = transformers.AutoModel.from_pretrained("run/release")
    weights = load_file(next(Path("run/release").glob("*.safetensors")))
    assert any("word_embeddings" in name for name in weights) == (adapt == "full")
    tokens = transformers.AutoTokenizer.from_pretrained(bert)(["the meal was good"], return_tensors="pt")
    embedding = F.normalize(network(**tokens).last_hidden_state.mean(1))
    pretrained = F.normalize(transformers.AutoModel.from_pretrained(bert)(**tokens).last_hidden_state.mean(1))
    assert not torch.allclose(embedding, pretrained, atol=1e-5)
    centred = embedding - weights["whitening.mean"]
    directions = weights["whitening.directions"]
    whitened = weights["whitening.length"] * F.normalize(centred - centred @ directions @ directions.T)
    calibration = described()["calibration"]
    scores = calibration["scale"] * F.linear(whitened, weights["head.weight"], weights["head.bias"])
    expected = (scores + torch.tensor(calibration["shift"])).softmax(1).detach()
    assert hg.load("run").predict_proba(["the meal was good"]) == pytest.approx(expected.numpy(), abs=1e-5)
    assert hushgrad("evaluate run reviews.csv --unit author --epsilon 8 --insecure-seed 0").status == 0

    further = hushgrad(f"{train} --init-from run --out further").json()
    assert further["guarantee"]["epsilon"] > 8
    assert torch.equal(hg.load("further").model.whitening.mean, weights["whitening.mean"])
    assert f"--adapt {adapt}" in hushgrad(f"train {text} {QUICK} --init-from run --out head").refusal()


def test_a_run_embeds_once_and_resumes_without_a_second_charge(hushgrad, text, monkeypatch):
    def interrupted(run, **_):
        next(iter(run))
        raise KeyboardInterrupt

    embedded = []
    embed_all = classifier.embed_all
    monkeypatch.setattr(classifier, "embed_all", lambda *given: embedded.append(given[2]) or embed_all(*given))
    hg.Ledger("people.json", epsilon=9, delta=1e-5, unit="author")
    train = f"train {text} --epsilon 8 --epochs 3 --ledger people.json"
    with monkeypatch.context() as patch:
        patch.setattr(hg.PrivateTraining, "fit", interrupted)
        assert hushgrad(train).status == 130
    assert sum(embedded) == 1000
    charged = hg.Ledger("people.json").spent
    learned = load_file("run/release/model.safetensors")["whitening.mean"]

    assert "max_length" in hushgrad(f"{train} --resume --max-length 8").refusal()
    assert hushgrad(f"{train} --resume").status == 0
    assert torch.equal(hg.load("run").model.whitening.mean, learned)
    assert hg.Ledger("people.json").spent == charged > 7
    embedded.clear()
    assert "budget" in hushgrad(f"{train} --out again").err
    assert not embedded


def test_a_folder_of_classes_trains_by_person_and_predicts_from_files(hushgrad, resnet, tmp_path):
    save_photographs(tmp_path / "photos" / "train", 600)
    save_photographs(tmp_path / "photos" / "test", 20, seed=1)
    (tmp_path / "photos" / "train" / "red" / "._p0_0.png").write_text("what macOS leaves behind")
    assert "CLASS/PERSON_any.png" in hushgrad(f"train photos --model {resnet} {QUICK}").refusal()
    result = hushgrad(f"train photos --unit prefix --model {resnet} {QUICK} --json").json()
    assert (result["guarantee"]["dataset_size"], result["test"]["examples"]) == (300, 20)
    assert result["test"]["accuracy"] == 1

    release = hg.load("run")
    assert release.predict("photos/test/red/p0_0.png").tolist() == ["red"]
    assert release.predict(["photos/test/blue/p1_0.png"]).tolist() == ["blue"]
    lines = hushgrad("predict run photos/test --keep file").out.splitlines()
    assert len(lines) == 21
    assert all(line.split(",")[1] == line.partition("/")[0] for line in lines[1:])
    evaluated = hushgrad("evaluate run photos --unit prefix --epsilon 8 --insecure-seed 0 --json").json()
    assert evaluated["guarantee"]["dataset_size"] == 10


def test_names_that_would_split_one_person_into_several_are_refused(hushgrad, resnet, tmp_path):
    save_photographs(tmp_path / "photos", 8)
    Path("photos/red/p0_1.png").rename("photos/red/p0-1.png")
    assert "has 'red/p0-1.png'" in hushgrad(f"train photos --unit prefix --model {resnet} {QUICK}").refusal()
    assert "CLASS/PERSON/any.png" in hushgrad(f"train photos --unit folder --model {resnet} {QUICK}").refusal()
    Path("photos/again").symlink_to("red")
    assert "count twice" in hushgrad(f"train photos --unit row --model {resnet} {QUICK}").refusal()


def test_a_federation_learns_the_whitening_and_sends_only_the_head(hushgrad, text):
    federate = f"federate {text} --protect record --clients 3 --rounds 10 --epsilon 8 --insecure-seed 0 --json"
    assert hushgrad(federate).json()["test"]["accuracy"] > 0.95
    model = hg.load("run").model
    assert model.whitening.mean.norm() > 0.5
    assert [name for name, _ in model.named_parameters()] == ["head.weight", "head.bias"]


@pytest.mark.parametrize(
    "command", ["plan", "audit --quick --canaries 20", "study --seeds 2 --no-tuning --compare none --probes 2"]
)
def test_the_analyses_take_text(hushgrad, text, command):
    assert hushgrad(f"{command} {text} --epsilon 8 --steps 4 --json").json()


def test_bad_images_are_named_by_row_and_file_before_anything_is_charged(hushgrad, resnet, tmp_path):
    save_photographs(tmp_path / "scans", 4)
    (tmp_path / "scans" / "red" / "p0_1.png").write_bytes(b"\x89PNG")
    files = ["red/p0_0.png", "red/p0_1.png", "blue/p1_0.png", "blue/lost.png"]
    pl.DataFrame({"file": files, "finding": [0, 0, 1, 1], "patient": [0, 0, 1, 1]}).write_csv("scans/index.csv")
    hg.Ledger("patients.json", epsilon=9, delta=1e-5, unit="patient")
    before = Path("patients.json").read_bytes()
    options = f"--image file --target finding --unit patient --model {resnet} --epsilon 3 --ledger patients.json"
    refusal = hushgrad(f"train scans/index.csv {options}").refusal()
    assert all(part in refusal for part in ("row 3 of 'scans/index.csv'", "p0_1.png", "1 more", "lost.png"))
    assert Path("patients.json").read_bytes() == before


def test_texts_that_are_cut_are_counted_only_in_internal_files(hushgrad, text):
    notes = hushgrad(f"train {text} {QUICK} --max-length 8 --json").json()["test"]["notes"]
    long = sum(len(review.split()) + 2 >= 8 for review in reviews(1000)["review"])
    assert any(note.startswith(f"{long} of the 1,000 texts") for note in notes)
    assert not any(b"reach the limit" in file.read_bytes() for file in Path("run/release").iterdir())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--text review --target review --unit author", "no other option may name it"),
        ("--text reveiw --target mood --unit author", "Did you mean 'review'"),
        ("--text review --target mood", "needs --unit"),
        ("--text review --image review --target mood --unit author", "only one of"),
        ("--text review --target mood --unit author --model mlp", "names a pretrained model"),
        ("--target mood --unit author --adapt lora", "for a pretrained model"),
    ],
)
def test_options_that_cannot_work_are_refused(hushgrad, text, options, cause):
    assert cause in hushgrad(f"train reviews.csv {options} --epsilon 3").refusal()
