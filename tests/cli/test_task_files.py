import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hushgrad.training.release import read_weights

TASK = """\
import torch
import hushgrad as hg

def loss(model, batch):
    {in_loss}
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")

def build():
    {in_build}
    x = torch.linspace(-1, 1, 120).reshape(40, 3)
    data = x, (x[:, 0] > 0).long()
    return hg.Task(lambda: torch.nn.Linear(3, 2), torch.optim.Adam, data, loss, data)
"""
TRAIN = "train project/task.py:build --epsilon 3 --steps 2 --force"


@pytest.fixture
def write(tmp_path):
    (tmp_path / "project").mkdir()

    def write(in_loss="pass", in_build="pass", **siblings):
        for name, text in {"task": TASK.format(in_loss=in_loss, in_build=in_build), **siblings}.items():
            (tmp_path / "project" / f"{name}.py").write_text(text)

    yield write
    sys.modules.pop("sibling", None)


def test_whatever_a_task_prints_the_output_is_one_object(hushgrad, write):
    write(in_loss="import sibling", sibling="import os; print('printed'); os.write(1, b'written')")
    result = hushgrad(TRAIN, "--json")
    assert result.json()["test"]["majority_baseline"] == 0.5
    assert "printed" in result.err
    assert "written" in result.err
    assert json.loads(Path("run/release/model.json").read_text())["format"] == "hushgrad-model"


def test_a_task_that_changes_folder_does_not_move_the_run(hushgrad, write, tmp_path):
    write(in_build="import os; os.chdir('project')")
    assert hushgrad(TRAIN).status == 0
    assert (tmp_path / "run" / "release").is_dir()


def test_a_seed_covers_what_the_task_draws(hushgrad, write):
    write(in_build="print('drew', torch.rand(1).item())")
    runs = [hushgrad(f"{TRAIN} --insecure-seed 5 --overwrite") for _ in range(2)]
    assert runs[0].err.splitlines()[0] == runs[1].err.splitlines()[0]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ({"in_build": "1 / 0"}, "task.py, line 9: ZeroDivisionError"),
        ({"in_build": "x = = 1"}, "task.py, line 9: SyntaxError"),
        ({"in_build": "raise SystemExit(0)"}, "task.py, line 9: SystemExit"),
        ({"in_build": "import json; json.loads('{')"}, "task.py, line 9: JSONDecodeError"),
        ({"in_build": "hg.Task(1, 2, 3, 4)"}, "task.py, line 9: model must be a function"),
        ({"in_build": "import sibling", "sibling": "\nopen('absent')"}, "sibling.py, line 2: FileNotFound"),
        ({"in_loss": "batch[7]"}, "task.py, line 5: "),
        ({"in_build": "return 3"}, "must return an hg.Task, but returned int"),
        ({"task": "def make(): pass"}, "no function 'build'. Its functions are ['make']"),
        ({"task": "def build(size): pass"}, "must need no arguments"),
    ],
)
def test_an_error_in_the_users_code_is_located(hushgrad, write, code, message):
    write(**code)
    assert message in hushgrad(TRAIN).refusal()
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("project/task.py", "project/task.py:build"),
        ("absent.py:build", "Cannot read 'absent.py'"),
        ("project/task.py:build --model mlp", "its own model"),
    ],
)
def test_a_task_named_wrongly_is_refused(hushgrad, write, arguments, message):
    write()
    assert message in hushgrad(f"train {arguments} --epsilon 1").refusal()


def test_ctrl_c_exits_130_and_leaves_a_model_with_the_planned_guarantee(write, tmp_path):
    write(in_loss="print('running', flush=True)")
    command = "-m hushgrad train project/task.py:build --noise-multiplier 50 --steps 1000000"
    with subprocess.Popen(
        [sys.executable, *command.split()],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        # A test runner started in the background passes on an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        running = (line for line in process.stderr if line == "running\n")
        for _ in range(50):  # Past the dry run.
            next(running)
        process.send_signal(signal.SIGINT)
        rest = process.stderr.read()
    assert process.returncode == 130
    assert "Traceback" not in rest
    weights, guarantee = read_weights(tmp_path / "run")
    assert guarantee.events[0].steps == 1000000
    assert all(weight.isfinite().all() for weight in weights.values())
    assert (tmp_path / "run" / "checkpoint" / "run.safetensors").exists()
