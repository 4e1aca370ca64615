"""`hushgrad train --resume`, killed at random moments, with a ledger."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import hushgrad as hg

KILLS, STEPS = 50, 3000
TASK = """
import os, torch, hushgrad as hg

class Publishing(torch.optim.SGD):
    '''Writes down each noised gradient, with what the ledger showed at that moment.'''

    def step(self):
        noise = self.param_groups[0]["params"][0].grad.numpy().tobytes().hex()
        entries = hg.Ledger("ledger.json").entries
        with open("released", "a") as file:
            file.write(f"{noise} {len(entries)} {entries[0].steps_claimed}\\n")
        super().step()

def build():
    torch.manual_seed(0)
    model = lambda: torch.nn.Linear(8, 1, bias=False)
    return hg.Task(model, lambda p: Publishing(p, 0.1), torch.zeros(10, 8), lambda m, x: m(x).sum(1))
"""
COMMAND = f"train task.py:build --epsilon 1 --steps {STEPS} --ledger ledger.json --resume --force --json"


def kill_again_and_again():
    """Runs in a process of its own. Each attempt is forked from it, which spares importing torch 50 times."""
    import torch

    import hushgrad.tasks
    from hushgrad.cli import main
    from hushgrad.training import checkpointer

    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)], 0.1)
    hushgrad.calibrate(epsilon=1, delta=1e-5, sample_rate=1, steps=STEPS)
    # So that many kills land in the middle of a write.
    checkpointer._MIN_SECONDS = 0
    checkpointer._WORK_PER_SAVE = 1
    chance, released, statuses = random.Random(0), Path("released"), []
    released.touch()
    for attempt in range(KILLS + 1):
        size = released.stat().st_size
        if not (child := os.fork()):
            main(COMMAND.split())
        if attempt < KILLS:
            # The first attempts die while setting up, and the rest once they are under way.
            while attempt >= 10 and released.stat().st_size == size and not os.waitid(os.P_PID, child, _PEEK):
                time.sleep(0.001)
            time.sleep(chance.uniform(0, 0.015 * (attempt + 1) if attempt < 10 else 0.02))
            os.kill(child, signal.SIGKILL)
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    Path("statuses").write_text(json.dumps(statuses))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_run_killed_fifty_times_always_resumes_within_its_charge_and_never_repeats_noise(tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    ledger = hg.Ledger(tmp_path / "ledger.json", epsilon=1.2, delta=1e-5)
    done = subprocess.run([sys.executable, __file__], cwd=tmp_path, capture_output=True, text=True, timeout=400)
    assert json.loads((tmp_path / "statuses").read_text()) == [-signal.SIGKILL] * KILLS + [0], done.stderr
    noises, entries, claimed = zip(*map(str.split, (tmp_path / "released").read_text().splitlines()), strict=True)
    assert STEPS / 3 < len(set(noises)) == len(noises) <= STEPS
    assert set(entries) == {"1"}
    assert all(int(count) >= number for number, count in enumerate(claimed, 1))
    assert [entry.run_id for entry in ledger.entries] == [hg.Guarantee.read(tmp_path / "run").run_id]
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["internal", "release"]


if __name__ == "__main__":
    _PEEK = os.WEXITED | os.WNOHANG | os.WNOWAIT
    kill_again_and_again()
