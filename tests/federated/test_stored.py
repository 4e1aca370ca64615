"""Checkpoints of each kind of federation, as format version 1 stored them, resume whole."""

import shutil
from pathlib import Path

import pytest
import torch
from federations import CENTRAL, LOCAL, SILOS, federation, sgd

import hushgrad as hg
from hushgrad.training import checkpoint

KINDS = {
    "central": {**CENTRAL, "clip": hg.AdaptiveClip()},
    "local": {**LOCAL, "noise": "laplace"},
    "silos": {**SILOS, "aggregator": "noise-aware"},
    "distributed": {"protect": "record", "trust": "distributed"},
}


def stored_run(kind, model=None):
    """The run whose second round `checkpoints_v1/KIND.safetensors` holds."""
    return federation(model, epsilon=3, rounds=4, server_optimizer=sgd(0.1, momentum=0.5), **KINDS[kind])


@pytest.mark.parametrize("kind", KINDS)
def test_a_version_1_checkpoint_resumes_whole(kind, tmp_path):
    path = Path(shutil.copy(Path(__file__).with_name("checkpoints_v1") / f"{kind}.safetensors", tmp_path))
    stored, model = checkpoint.decode(path.read_bytes(), path), torch.nn.Linear(4, 2)
    run = stored_run(kind, model).load(path, unused=True)
    assert torch.equal(model.weight, stored["model"]["weight"])
    assert [step.index for step in run] == [2, 3]
    assert run.guarantee.run_id == stored["guarantee"]["run_id"]
    assert 2.99 < run.guarantee.epsilon <= 3
