"""A client's spend follows who it is, not where it stands in the list."""

import random
import shutil
import stat
from collections import Counter, deque

import pytest
import torch
from federations import CENTRAL, LOCAL, NOISELESS, SILOS, federation, projection, sgd

import hushgrad as hg
from hushgrad.federated.roster import Roster

COUNT = 12
DISTRIBUTED = {"protect": "client", "trust": "distributed"}


def marked_clients(rows=3):
    """Client n holds multiples of the nth unit vector, so a round's step shows who took part."""
    return [torch.eye(COUNT)[client] * torch.arange(1, rows + 1)[:, None] for client in range(COUNT)]


class Watched:
    """A run of one turn for each client, in three rounds, that counts whose updates reach the server."""

    def __init__(self, clients, joined, mode=LOCAL, **settings):
        self.model, loss = projection(COUNT)
        self.joined = joined
        noise = 1e-4 if mode is DISTRIBUTED else NOISELESS
        optimizers = {"client_optimizer": sgd(1), "server_optimizer": sgd(0)}
        self.run = federation(
            self.model, clients, loss, **mode, **optimizers, noise_multiplier=noise, cohort_size=4, clip=1, **settings
        )

    def take(self, rounds=3):
        for _, _ in zip(range(rounds), self.run, strict=False):
            self.joined.update(self.model.weight.grad[0].abs().gt(0.01).nonzero().flatten().tolist())
        return self.run


def interrupted(path, clients, **settings):
    joined = Counter()
    Watched(clients, joined, **settings).take(1).save(path)
    return joined


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved" / "run.safetensors"


@pytest.mark.parametrize("mode", [LOCAL, DISTRIBUTED], ids=["local", "distributed"])
def test_every_client_joins_once_however_the_list_and_its_rows_are_ordered_on_resuming(path, mode):
    joined = interrupted(path, marked_clients(), mode=mode)
    shuffled = [rows.flip(0) for rows in random.Random(0).sample(marked_clients(), COUNT)]
    Watched(shuffled, joined, mode, checkpoints=hg.Checkpoints(path, resume=True)).take(1).save(path)
    Watched(marked_clients()[::-1], joined, mode, checkpoints=hg.Checkpoints(path, resume=True)).take(1)
    assert joined == Counter(range(COUNT))


@pytest.mark.parametrize("container", [list, deque])
def test_shuffling_the_list_between_rounds_changes_nothing(container):
    clients, joined = container(marked_clients()), Counter()
    watched = Watched(clients, joined)
    for seed in range(3):
        watched.take(1)
        random.Random(seed).shuffle(clients)
    assert joined == Counter(range(COUNT))


def test_with_ids_the_records_may_change_too(path):
    names = [f"phone {client}" for client in range(COUNT)]
    joined = interrupted(path, marked_clients(), client_ids=names)
    resumed = Watched(marked_clients(rows=5)[::-1], joined, client_ids=names[::-1])
    resumed.run.load(path)
    resumed.take(2)
    assert joined == Counter(range(COUNT))


def test_without_ids_one_client_may_change_but_not_two(path):
    joined = interrupted(path, marked_clients())
    clients = marked_clients()
    clients[:2] = marked_clients(rows=5)[:2]
    with pytest.raises(hg.SettingError, match=r"2 of the run's clients .* client_ids"):
        Watched(clients[::-1], joined).run.load(path)
    clients[1] = marked_clients()[1]
    resumed = Watched(clients[::-1], joined)
    resumed.run.load(path)
    resumed.take(2)
    assert joined == Counter(range(COUNT))


def test_ids_that_are_first_given_on_resuming_are_the_first_indices(path):
    joined = interrupted(path, marked_clients())
    resumed = Watched(marked_clients(rows=5)[::-1], joined, client_ids=range(COUNT)[::-1])
    resumed.run.load(path)
    resumed.take(2)
    assert joined == Counter(range(COUNT))


def test_ids_that_the_records_contradict_are_refused(path):
    joined = interrupted(path, marked_clients())
    with pytest.raises(hg.SettingError, match="records show"):
        Watched(marked_clients()[::-1], joined, client_ids=range(COUNT)).run.load(path)


def test_clients_that_are_always_invited_but_may_not_always_join_have_a_roster(path):
    federation(**LOCAL, cohort_size=6, participations=1).save(path)
    assert len(list(path.parent.glob(".clients-*"))) == 1


@pytest.mark.parametrize("ids", [[1, 2], [0] * COUNT, "abcdefghijkl", 7, [0.5 + n for n in range(COUNT)]])
def test_ids_must_tell_the_clients_apart(ids):
    with pytest.raises(hg.SettingError, match="client_ids"):
        Watched(marked_clients(), Counter(), client_ids=ids)


def test_silos_with_budgets_of_their_own_must_keep_their_order(path):
    silos, settings = marked_clients()[:3], {**SILOS, "epsilon": [1, 2, 3]}

    def build(silos):
        model, loss = projection(COUNT)
        return federation(model, silos, loss, **settings)

    build(silos).save(path)
    with pytest.raises(hg.SettingError, match="silo 0 is now at index 2, silo 2 is now at index 0"):
        build(silos[::-1]).load(path)
    assert build(silos).load(path).fit(progress=False).finished


def test_the_fingerprints_are_internal_and_a_checkpoint_needs_them(path, tmp_path):
    interrupted(path, marked_clients())
    (roster,) = path.parent.glob(".clients-*")
    assert stat.S_IMODE(roster.stat().st_mode) == 0o600
    assert not any(identity.tobytes() in path.read_bytes() for identity in Roster.read(roster).identities)
    moved = shutil.move(path.parent, tmp_path / "moved") / path.name
    Watched(marked_clients(), Counter()).run.load(moved)
    moved.with_name(roster.name).unlink()
    with pytest.raises(hg.DataError, match="list of clients"):
        Watched(marked_clients(), Counter()).run.load(moved)
    assert Watched(marked_clients(), Counter(), client_ids=range(COUNT)).run.load(moved).steps_taken == 1


def test_a_trusted_server_draws_afresh_so_it_keeps_no_roster(path):
    federation(**CENTRAL, cohort_size=2).save(path)
    assert not list(path.parent.glob(".clients-*"))


def test_a_checkpoint_that_is_refused_leaves_the_clients_their_numbers(path, tmp_path):
    interrupted(path, marked_clients())
    next(path.parent.glob(".steps-*.json")).unlink()
    joined = Counter()
    watched = Watched(marked_clients()[::-1], joined)
    with pytest.raises(hg.DataError, match="count of steps"):
        watched.run.load(path)
    later = tmp_path / "later" / "run.safetensors"
    watched.take(1).save(later)
    Watched(marked_clients()[::-1], joined, checkpoints=hg.Checkpoints(later, resume=True)).take(2)
    assert joined == Counter(range(COUNT))


def test_clients_whose_records_depend_on_those_read_before_them_are_refused():
    class RunningScale:
        def __init__(self):
            self.largest = 0.0

        def __len__(self):
            return COUNT

        def __getitem__(self, client):
            rows = marked_clients()[client] * (client + 1)
            self.largest = max(self.largest, float(rows.max()))
            return rows / self.largest

    with pytest.raises(hg.DataError, match="client"):
        Watched(RunningScale(), Counter())
