"""Only the spine builds events, charges a budget, or draws noise and batches. Each rule is read off the syntax tree."""

import ast
from collections.abc import Iterator
from pathlib import Path

import pytest

import hushgrad
from hushgrad.deployment.run import DeployedRun
from hushgrad.federated.training import FederatedTraining
from hushgrad.mechanism.sampling import SAMPLERS
from hushgrad.training.private_training import PrivateTraining
from hushgrad.training.run import Run

SOURCE = Path(hushgrad.__file__).parent
SPINE = ("accounting/", "mechanism/")

EVENTS = {"Event"}
JOURNALS = {"Journal", "StepJournal", "MachineJournal", "MachineClaim"}
LEDGER_METHODS = {"charge", "charge_preprocessing", "journal", "claim", "give_back"}
NOISE = {"Normals", "Laplaces", "DiscreteGaussians", "GaussianNoise", "LaplaceNoise", "noise_of", "add_jointly"}
NOISE |= {"CorrelatedNoise"}
BATCHES = {"bernoulli_indices", "subset_indices", "sampler_for", "SAMPLERS"}
BATCHES |= {sampler.__name__ for sampler in SAMPLERS.values()}
TRUSTS = {"central", "local", "distributed"}


def used_names(tree: ast.AST, names: set[str]) -> Iterator[int]:
    """The lines that import any of `names`, or reach one through a module."""
    for node in ast.walk(tree):
        imported = isinstance(node, ast.ImportFrom) and any(alias.name in names for alias in node.names)
        if imported or (isinstance(node, ast.Attribute) and node.attr in names):
            yield node.lineno


def builds_events(tree: ast.AST) -> Iterator[int]:
    """Other layers may name the type, but not call it. Threads have events of their own."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            *owner, name = ast.unparse(node.func).split(".")
            if name in EVENTS and owner not in (["threading"], ["asyncio"]):
                yield node.lineno
        elif isinstance(node, ast.alias) and node.name in EVENTS and node.asname:
            yield node.lineno


def charges_or_claims(tree: ast.AST) -> Iterator[int]:
    yield from used_names(tree, JOURNALS)
    for node in ast.walk(tree):
        # A ledger's methods all take an argument, unlike the `charge()` of a site's account, which uses the spine.
        is_method_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
        if is_method_call and node.func.attr in LEDGER_METHODS and (node.args or node.keywords):
            yield node.lineno


def draws_noise(tree: ast.AST) -> Iterator[int]:
    return used_names(tree, NOISE)


def draws_batches(tree: ast.AST) -> Iterator[int]:
    return used_names(tree, BATCHES)


def compares_trust(tree: ast.AST) -> Iterator[int]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            texts = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
            if "trust" in ast.unparse(node) and texts & TRUSTS:
                yield node.lineno


# Each rule, with the paths that may break it and a line that does.
RULES = {
    builds_events: (SPINE, "event = accounting.Event(steps=1)"),
    charges_or_claims: (SPINE, "self._ledger.charge(guarantee)"),
    draws_noise: ((*SPINE, "randomness/"), "from hushgrad.randomness import Normals as Source"),
    # Simulated dropouts, and the draw among one unit's own examples, earn no amplification.
    draws_batches: (
        (*SPINE, "randomness/", "federated/faults.py", "gradients/units.py", "data/units.py"),
        "units = randomness.bernoulli_indices(stream, 10, 0.5)",
    ),
    compares_trust: (("accounting/", "federated/trust/"), "secret = terms.trust in ('central',)"),
}


@pytest.fixture(scope="module")
def trees():
    return {file.relative_to(SOURCE).as_posix(): ast.parse(file.read_bytes()) for file in SOURCE.rglob("*.py")}


@pytest.mark.parametrize("rule", RULES)
def test_nothing_outside_its_layer(rule, trees):
    allowed, offence = RULES[rule]
    assert list(rule(ast.parse(offence))) == [1]
    found = [f"{path}:{line}" for path, tree in trees.items() if not path.startswith(allowed) for line in rule(tree)]
    assert found == []


@pytest.mark.parametrize(
    ("facade", "own"), [(PrivateTraining, set()), (FederatedTraining, set()), (DeployedRun, {"fit", "steps_trained"})]
)
def test_no_run_replaces_a_part_of_the_training_loop(facade, own):
    assert facade.__bases__ == (Run,)
    assert {name for name in vars(facade).keys() & vars(Run).keys() if not name.startswith("__")} == own
