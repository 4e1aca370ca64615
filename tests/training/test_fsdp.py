"""Models sharded by `fully_shard`, on real processes over gloo."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from reference import assert_near, by_unit, clipped_sum, examples_of, gradients_by_loop
from safetensors.torch import load_file

import hushgrad as hg
from hushgrad.training.checkpointer import Checkpointer

SCRIPT = Path(__file__).with_name("fsdp_script.py")
script = SimpleNamespace(**runpy.run_path(str(SCRIPT)))
pytestmark = pytest.mark.filterwarnings("ignore::hushgrad.UtilityWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsdp")
    paths = os.pathsep.join([str(Path(hg.__file__).parents[1]), str(SCRIPT.parents[1] / "support")])
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONPATH": paths}
    subprocess.run([sys.executable, SCRIPT, folder], env=environment, check=True, timeout=600)
    return folder


@pytest.fixture(scope="module", params=[2, 4])
def ranks(request, folder):
    return [torch.load(folder / f"every_case-{request.param}-{rank}.pt") for rank in range(request.param)]


@pytest.mark.parametrize("kind", ["full", "sharded adapters", "whole adapters"])
def test_a_llama_has_the_clipped_sum_of_one_process(kind, ranks, folder):
    examples = [(tokens[None],) for (tokens,) in script.TEXTS]
    gradients = gradients_by_loop(script.llama(folder, lora=kind != "full"), script.text_loss, examples)
    assert gradients.norm(dim=1).max() > 1
    for seen in ranks:
        assert_near(seen["sums"][kind].double(), clipped_sum(gradients, 1) / 9)


@pytest.mark.parametrize("case", ["rows", "units", "branches", "checkpointed"])
def test_ranks_that_take_different_paths_have_the_sum_of_one_process(case, ranks):
    model, loss = (
        (script.network(2400), script.branching_loss) if case == "branches" else (script.network(), script.row_loss)
    )
    gradients = gradients_by_loop(model, loss, examples_of(script.FEW if case in ("units", "branches") else script.X))
    gradients = by_unit(gradients, script.IDS) if case == "units" else gradients
    assert_near(ranks[-1]["sums"][case].double(), clipped_sum(gradients, 1) / len(gradients))


def test_autocast_and_layers_with_their_own_bounds_have_the_sum_of_one_process(ranks):
    gradients = gradients_by_loop(script.network(), script.row_loss, examples_of(script.X))
    by_layer = torch.cat([clipped_sum(gradients[:, :40], 1), clipped_sum(gradients[:, 40:], 3)])
    assert_near(ranks[0]["sums"]["per layer"].double(), by_layer / 90)
    torch.testing.assert_close(ranks[0]["sums"]["autocast"].double(), clipped_sum(gradients, 1) / 90, rtol=0, atol=5e-3)


@pytest.mark.parametrize(("case", "sensitivity"), [("secret", 1), ("seeded", 1), ("per layer", 2**0.5)])
def test_each_shard_of_each_step_has_noise_of_its_own_with_the_right_variance(case, sensitivity, ranks):
    shards = ranks[0]["noise"][case].view(2 * len(ranks), -1)
    assert shards.std(1).tolist() == pytest.approx([2 * sensitivity / 4] * len(shards), rel=0.06)
    assert (torch.corrcoef(shards) - torch.eye(len(shards))).abs().max() < 0.08


def test_a_seed_repeats_the_noise(ranks):
    assert torch.equal(ranks[0]["seeded again"], ranks[0]["noise"]["seeded"])


def adaptive_run(model):
    return script.long_run(model, clip=hg.AdaptiveClip(), diagnostics=hg.NoisedLoss())


def test_a_checkpoint_from_another_number_of_ranks_goes_on_as_one_process_does(ranks):
    model = script.network()
    metrics = [step.metrics for step in adaptive_run(model)]
    for seen in ranks:
        torch.testing.assert_close(seen["resumed"], model.state_dict(), rtol=0, atol=1e-4)
        for name in ("clip", "loss"):
            assert [step[name] for step in seen["metrics"]] == pytest.approx([step[name] for step in metrics[:3]], 1e-4)


def test_one_process_resumes_what_four_ranks_saved(folder):
    expected = script.network()
    adaptive_run(expected).fit(progress=False)
    model = script.network()
    adaptive_run(model).load(folder / "from-4").fit(progress=False)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-4)


def test_each_rank_saves_its_own_rows_and_only_the_last_save_is_kept(folder):
    (save,) = (folder / "full-4.checkpoint.shards").iterdir()
    sizes = [sum(map(torch.numel, load_file(save / f"{rank}.safetensors").values())) for rank in range(4)]
    assert sum(sizes) == sum(map(torch.numel, script.llama(folder, lora=False).state_dict().values()))
    assert max(sizes) < 0.3 * sum(sizes)
    assert sum(map(torch.numel, load_file(folder / "full-4.checkpoint").values())) < 0.01 * sum(sizes)


def test_a_missing_or_damaged_shard_is_named(folder, tmp_path):
    shutil.copy(folder / "from-2", tmp_path)
    with pytest.raises(hg.DataError, match=r"0\.safetensors.*from-2\.shards"):
        adaptive_run(script.network()).load(tmp_path / "from-2")
    (file,) = shutil.copytree(folder / "from-2.shards", tmp_path / "from-2.shards").glob("*/1.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + b"junk")
    with pytest.raises(hg.DataError, match=r"1\.safetensors.*damaged"):
        adaptive_run(script.network()).load(tmp_path / "from-2")


def test_the_shards_of_a_save_that_was_cut_short_go_before_the_next_needs_room(folder, tmp_path):
    path = Path(shutil.copy(folder / "from-2", tmp_path))
    (needed,) = shutil.copytree(folder / "from-2.shards", tmp_path / "from-2.shards").iterdir()
    shutil.copytree(needed, needed.with_name("0" * 16))
    with Checkpointer(hg.Checkpoints(path, overwrite=True)).locked(None):
        assert list(needed.parent.iterdir()) == [needed]


@pytest.mark.parametrize("metadata", [{}, {"sha256": "0", "shards": "{"}])
def test_no_shard_is_removed_beside_a_checkpoint_that_cannot_be_read(metadata, folder, tmp_path, monkeypatch):
    path = Path(shutil.copy(folder / "from-2", tmp_path))
    (needed,) = shutil.copytree(folder / "from-2.shards", tmp_path / "from-2.shards").iterdir()
    monkeypatch.setattr("hushgrad.training.checkpoint._metadata_at", lambda _: metadata)
    with Checkpointer(hg.Checkpoints(path, overwrite=True)).locked(None):
        assert len(list(needed.iterdir())) == 2


def test_where_the_ranks_share_no_disk_rank_zero_writes_one_file(folder):
    assert not (folder / "apart.shards").exists()
    expected, model = script.network(), script.network()
    script.long_run(expected).fit(progress=False)
    script.long_run(model).load(folder / "apart").fit(progress=False)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", ["full", "sharded adapters"])
def test_a_release_loads_without_hushgrad_and_predicts_the_same(kind, ranks, folder):
    release = folder / f"{kind}-{len(ranks)}" / "release"
    if kind == "full":
        model = transformers.AutoModelForCausalLM.from_pretrained(release)
    else:
        model = peft.PeftModel.from_pretrained(script.llama(folder), release)
        assert not (release / "model.safetensors").exists()
    torch.testing.assert_close(model(script.TEXTS[0][0][None]).logits, ranks[-1]["logits"][kind])
    assert (
        hg.Guarantee.read(release).weights_sha256
        == sha256(next(release.glob("*.safetensors")).read_bytes()).hexdigest()
    )


@pytest.fixture(scope="module")
def rarer(folder):
    return torch.load(folder / "rarer_cases-2-0.pt")


def test_resuming_brings_back_a_frozen_base_of_unknown_origin(rarer):
    torch.testing.assert_close(rarer["resumed"], rarer["saved"], rtol=0, atol=0)


def test_correlated_noise_takes_back_part_of_each_shards_own(rarer):
    # The rows are the two shards of the first step, and then those of the second.
    correlations = torch.corrcoef(rarer["correlated"].view(4, -1))
    assert correlations[0, 2] < -0.15
    assert correlations[1, 3] < -0.15
    assert correlations[::2, 1::2].abs().max() < 0.06


def test_a_step_does_not_start_over_once_part_of_it_is_with_other_ranks(rarer):
    assert rarer["out of memory"].startswith("SettingError: On rank 1: Memory ran out")


def test_a_write_to_a_shard_through_a_closure_is_undone_and_refused(rarer):
    error, moved = rarer["closure"]
    assert moved == 0
    assert "writes to a sharded weight" in error


def test_every_rank_adds_the_noise_that_rank_zero_charges_for(rarer):
    assert rarer["calibrated unlike"].view(4, -1).std(1).tolist() == pytest.approx([2 / 4] * 4, rel=0.06)


def test_the_average_of_a_layer_with_activation_checkpointing_resumes(rarer):
    torch.testing.assert_close(*rarer["wrapped"], rtol=0, atol=1e-5)


def test_a_trainer_stops_resumes_and_saves_the_model_of_one_process(folder, tmp_path):
    alone = script.trainer(script.llama(folder), tmp_path, 1)
    alone.train()
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder / "trainer")
    torch.testing.assert_close(saved.state_dict(), alone.model.state_dict(), rtol=0, atol=1e-5)
    assert not torch.allclose(saved.lm_head.weight, script.llama(folder).lm_head.weight, atol=1e-3)
    assert (folder / "trainer" / "guarantee.json").exists()
    tokens = script.TEXTS[0][0][None]
    evaluated = torch.load(folder / "under_a_trainer-2-1.pt")
    assert evaluated["losses"] == pytest.approx([saved(tokens, labels=tokens).loss.item()] * 2, 1e-4)
    assert evaluated["kept"] == [0]


@pytest.mark.parametrize("name", ["task", "lora", "full"])
def test_the_command_shards_a_model_and_releases_what_one_process_does(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert script.status_of(f"{script.commands(folder)[name]} --out alone-{name}") == 0
    runs = folder / f"sharded-{name}", folder / f"alone-{name}"
    found, expected = (load_file(next(run.glob("release/*.safetensors"))) for run in runs)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)
    assert not found.get("largest")
    found, expected = (json.loads((run / "internal" / "test.json").read_text()) for run in runs)
    assert found.keys() == expected.keys()
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-4)


def test_the_command_keeps_only_adapters_whole_and_resumes_on_more_ranks(folder):
    for rank in range(2):
        seen = torch.load(folder / f"from_the_command_line-2-{rank}.pt")
        lora, full, task = seen.pop("whole")
        assert seen == {"lora": 0, "full": 0, "task": 130, "diagnostics": 2}
        assert not full | task
        assert {"lora_" in name for name in lora} == {True}
    assert torch.load(folder / "from_the_command_line-3-2.pt") == {"task": 0}


def test_a_killed_rank_stops_the_others_and_the_run_goes_on_under_its_one_charge(folder):
    for rank in range(3):
        killed = torch.load(folder / f"paid_run-4-{rank}.pt")
        assert killed["indices"] == [0, 1, 2]
        assert "An exchange between the ranks failed" in killed["error"]
    # The step that was under way may have been released, so it is not taken again.
    assert torch.load(folder / "paid_run-3-0.pt") == {"indices": [4, 5, 6, 7], "error": None}
    assert len(hg.Ledger(folder / "ledger.json").entries) == 1
    assert hg.Guarantee.read(folder / "paid-run").epsilon <= 2


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("one rank fails", "shapes cannot be multiplied"),
        ("one rank saves", "The ranks are out of step"),
        ("writes", "writes to a sharded weight"),
        ("stateful", "gives another result for the same example"),
        ("tensor parallel", "tensor parallelism"),
        ("hybrid", "hybrid sharding"),
        ("offloaded", "CPUOffloadPolicy"),
        ("mixed precision", "MixedPrecisionPolicy"),
        ("partly", "'0.weight' is sharded, and '2.weight' is not"),
        ("off", "parallel='off'"),
        ("validation", "validation does not work"),
        ("task", "Train it with --shard-model"),
        ("missing", "There is no checkpoint"),
    ],
)
def test_every_rank_raises(case, message, ranks):
    for seen in ranks:
        assert message in (seen["refusals"][case] or "")
