import json
import sys
from dataclasses import dataclass

import numpy as np
import pytest

from hushgrad.cli import main


@dataclass
class Result:
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)

    def refusal(self):
        assert (self.status, self.out) == (2, "")
        assert "Error: " in self.err
        assert "Traceback" not in self.err
        return self.err


@pytest.fixture
def hushgrad(tmp_path, monkeypatch, capfd):
    """Runs a command line in this process, in an empty folder. Extra arguments are not split."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(words, *arguments):
        with pytest.raises(SystemExit) as stopped:
            main([*words.split(), *arguments])
        return Result(stopped.value.code, *capfd.readouterr())

    return run


@pytest.fixture
def table(tmp_path):
    """Writes `table.npz`: 500 training rows of two classes that a plane separates."""
    x = np.random.default_rng(0).normal(size=(1000, 8))
    y = x[:, 0] - x[:, 1] > 0
    np.savez(tmp_path / "table.npz", x_train=x[:500], y_train=y[:500], x_test=x[500:], y_test=y[500:])
