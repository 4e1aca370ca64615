"""Real processes under torchrun, on loopback."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from reference import assert_near, by_unit, clipped_sum, examples_of, gradients_by_loop, uneven_loss

import hushgrad as hg

SCRIPT = Path(__file__).with_name("ranks_script.py")
script = runpy.run_path(str(SCRIPT))
pytestmark = pytest.mark.filterwarnings("ignore:This run looks")


@pytest.fixture(scope="module", params=[2, 4])
def launched(request, tmp_path_factory):
    folder, size = tmp_path_factory.mktemp("ranks"), request.param
    launcher = f"-m torch.distributed.run --nproc-per-node {size} --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = [sys.executable, *launcher.split(), "--local-addr", "127.0.0.1", SCRIPT, folder]
    paths = os.pathsep.join([str(Path(hg.__file__).parents[1]), str(SCRIPT.parents[1] / "support")])
    subprocess.run(command, env={**os.environ, "PYTHONPATH": paths}, check=True, timeout=300)
    return folder, [torch.load(folder / f"{rank}.pt") for rank in range(size)]


@pytest.fixture
def ranks(launched):
    return launched[1]


@pytest.mark.parametrize("case", ["replicated", "sharded", "listed", "replicated units", "sharded units"])
def test_the_sum_is_that_of_one_process_on_the_leaders_weights(case, ranks):
    gradients = gradients_by_loop(script["network"](0), uneven_loss, examples_of(script["X"]))
    gradients = by_unit(gradients, script["IDS"]) if "units" in case else gradients
    for seen in ranks:
        assert_near(seen["sums"][case].double(), clipped_sum(gradients, 1) / len(gradients))


def test_a_seeded_run_repeats_one_process_noise_and_all(ranks):
    alone = script["first_gradient"](script["X"], batch_size=10, insecure_seed=3, noise_multiplier=1)
    torch.testing.assert_close(ranks[-1]["sums"]["seeded"], alone, rtol=0, atol=2e-4)


def test_only_the_leader_asks_queries_and_every_rank_gets_the_answers(ranks):
    (first, asked), *others = (seen["preprocessed"] for seen in ranks)
    assert (list(first), asked) == (["words", "mean", "decisions", "sharded", "settled"], 2)
    assert "Give every rank the same records" in first["sharded"]
    assert "the number of ranks" in first["settled"]
    assert others == [(first, 0)] * len(others)


def test_with_correlated_noise_each_unit_has_one_turn_an_epoch_and_keeps_it_on_resuming(ranks):
    for joined in ranks[-1]["turns"]:
        assert joined[:4].sum(0).tolist() == [1] * 60
        assert torch.equal(joined[:4], joined[4:])


def test_each_unit_is_drawn_once_at_most_and_at_the_accounted_rate(ranks):
    for drawn in ranks[0]["draws"]:
        assert set(drawn.unique().tolist()) == {0, 1}
        assert drawn.mean().item() == pytest.approx(0.25, abs=0.05)
    assert ranks[0]["draws"][2].sum(1).eq(15).all()


def test_the_noise_is_that_of_one_process_however_the_ranks_are_seeded(ranks):
    noises = torch.stack(ranks[0]["noise"])
    assert noises.std(1).tolist() == pytest.approx([2 / 4] * 3, rel=0.03)
    assert (torch.corrcoef(noises) - torch.eye(3)).abs().max() < 0.05
    assert all(torch.equal(torch.stack(seen["noise"]), noises) for seen in ranks)


def test_no_two_shards_share_noise(ranks):
    shards = ranks[0]["noise"][0].view(len(ranks), -1)
    assert shards.std(1).tolist() == pytest.approx([2 / 4] * len(ranks), rel=0.06)
    assert (torch.corrcoef(shards) - torch.eye(len(ranks))).abs().max() < 0.08


def test_each_layer_has_its_own_noise_wherever_the_shards_end(ranks):
    for noise, bound in zip(ranks[-1]["noise by layer"], (1, 3), strict=True):
        expected = 2 * bound * 2**0.5 / 4
        assert noise.view(-1, 1000).std(1).tolist() == pytest.approx([expected] * (len(noise) // 1000), rel=0.13)


def test_a_large_sum_keeps_its_precision(ranks):
    torch.testing.assert_close(ranks[-1]["aligned"], torch.tensor([0.6, 0.8, 0]), rtol=0, atol=2e-7)


def test_the_ranks_wait_for_rank_zero_past_the_default_timeout(ranks):
    assert [seen["slow validation"] for seen in ranks] == [2] * len(ranks)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("reordered", "DataError: Some records are on more than one rank"),
        ("reordered, declared", "DataError: Some records are on more than one rank"),
        ("categorical", "DataError: Some records are on more than one rank"),
        ("categorical, declared", "DataError: Some records are on more than one rank"),
        ("split by seed", "the ranks' data differ"),
        ("retried", "may no longer draw the same batches"),
        ("padded", "DataError: Some records are on more than one rank"),
        ("spanning", "DataError: Some 'user' has examples on two ranks"),
        ("unseen", "whether they overlap cannot be seen"),
        ("not sharded", "the ranks have the same records"),
        ("subsets", "the ranks have the same records"),
        ("not replicated", "the ranks' data differ"),
        ("out of step", "The ranks are out of step"),
        ("settings", "SettingError: clip is"),
        ("read ahead", "SettingError: workers is"),
        ("ledger", "There is no ledger"),
    ],
)
def test_what_would_count_a_unit_twice_or_split_the_replicas_is_refused_on_every_rank(case, message, ranks):
    assert all(message in (seen["refusals"][case] or "") for seen in ranks)


def test_ctrl_c_on_one_rank_stops_all_and_the_run_resumes_with_equal_replicas(launched):
    folder, ranks = launched
    first, *others = (seen["resumed"] for seen in ranks)
    assert (first["stopped"], first["indices"]) == (5, list(range(5, 12)))
    for other in others:
        torch.testing.assert_close(other.pop("weights"), first["weights"], rtol=0, atol=0)
        assert other.items() <= first.items()
    guarantee = hg.Guarantee.read(folder / "run")
    assert (guarantee, guarantee.dataset_size) == (hg.Guarantee.from_json(first["guarantee"]), 60)
    assert len(hg.Ledger(folder / "ledger.json").entries) == 1
