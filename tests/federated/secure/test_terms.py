import itertools
import math
import subprocess
import sys
from dataclasses import asdict, replace

import numpy as np
import pytest
from scipy import stats
from scipy.sparse.csgraph import connected_components
from secure_rounds import Round, terms_for

from hushgrad.errors import SettingError
from hushgrad.federated.secure.graph import Graph


def adjacency(graph, clients):
    matrix = np.zeros((clients, clients), int)
    np.put_along_axis(matrix, graph.neighbours(np.arange(clients)), 1, axis=1)
    return matrix


def is_safe(terms, corrupt, dropouts, degree, threshold):
    n = terms.clients

    def cut(removed):
        return math.comb(n, 2) * stats.hypergeom.pmf(degree, n, removed, degree)

    exposure = n * stats.hypergeom.sf(threshold - 1, n - 1, corrupt, degree) + cut(corrupt + dropouts)
    abort = n * stats.hypergeom.sf(degree - threshold, n - 1, dropouts, degree) + cut(dropouts)
    return (exposure <= terms.privacy_failure) & (abort <= terms.abort_failure)


@pytest.mark.parametrize(
    ("clients", "corrupt", "dropouts"), [(100, 10, 10), (100, 29, 5), (1000, 50, 333), (1000, 0, 100), (2000, 400, 0)]
)
def test_the_degree_is_the_least_that_scipy_finds_safe_and_the_threshold_the_highest(clients, corrupt, dropouts):
    terms = terms_for(clients, corrupt=corrupt / clients, dropout=dropouts / clients)
    assert (terms.least_survivors, terms.least_honest) == (clients - dropouts, clients - dropouts - corrupt)
    assert is_safe(terms, corrupt, dropouts, terms.degree, terms.threshold)
    assert not is_safe(terms, corrupt, dropouts, terms.degree, terms.threshold + 1)
    assert not is_safe(terms, corrupt, dropouts, terms.degree - 2, np.arange(1, terms.degree)).any()


def test_random_graphs_fail_no_more_often_than_stated():
    terms = terms_for(60, corrupt=0.2, dropout=0.2, privacy_failure=0.2, abort_failure=0.2)
    corrupt = np.arange(60) < 12
    left = np.arange(60) >= 48
    exposed = aborted = 0
    for trial in range(400):
        graph = Graph(trial.to_bytes(32), 60, terms.degree)
        exposed += graph.count_neighbours(corrupt).max() >= terms.threshold or not graph.connects(~corrupt & ~left)
        aborted += graph.count_neighbours(~left).min() < terms.threshold
    assert 0 < exposed <= 80
    assert 0 < aborted <= 80


@pytest.mark.parametrize("clients", [2, 3, 10, 32])
def test_a_small_cohort_has_the_complete_graph(clients):
    terms = terms_for(clients)
    assert (terms.degree, terms.threshold) == (clients - 1, terms.least_survivors - 1)


@pytest.mark.parametrize(("clients", "degree"), [(2, 1), (6, 5), (7, 6), (7, 2), (8, 4)])
def test_the_graph_agrees_with_its_adjacency_matrix_on_every_subset(clients, degree):
    graph = Graph(bytes(32), clients, degree)
    matrix = adjacency(graph, clients)
    neighbours = graph.neighbours(np.arange(clients))
    assert (matrix.sum(1) == degree).all()
    assert not matrix.trace()
    assert (neighbours[neighbours, np.arange(degree)[::-1]] == np.arange(clients)[:, None]).all()
    for present in map(np.array, filter(any, itertools.product([False, True], repeat=clients))):
        assert np.array_equal(graph.count_neighbours(present), matrix @ present)
        assert graph.connects(present) == (connected_components(matrix[present][:, present])[0] == 1)


def test_the_graph_follows_from_the_clients_keys_not_from_the_terms():
    terms = terms_for(40, corrupt=0, dropout=0)
    first, second = (adjacency(Round("share", terms).server._transcript.roster.graph, 40) for _ in range(2))
    assert (first & second).sum() < first.sum() / 2


@pytest.mark.parametrize("noise", [0.1, 1, 30])
def test_the_limit_leaves_room_for_skellam_and_discrete_gaussian_noise(noise):
    terms = terms_for(100, length=10**5, noise=noise)
    room = terms.limit - terms.bound
    points = np.arange(-2000, 2001)
    weights = np.exp(-(points**2) / (2 * noise**2))
    skellam = stats.skellam.pmf(points, noise**2 / 2, noise**2 / 2)
    for law in (weights / weights.sum(), skellam):
        assert law[abs(points) > room].sum() * 100 * 10**5 <= terms.privacy_failure
    assert room < 10 * noise + 20
    assert terms.modulus > 2 * 100 * terms.limit


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"clients": 1024, "bound": 2**21}, "needs 33 bits.*within 2,097,151"),
        ({"noise": 1e8}, "coarse"),
        ({"clients": 1}, "at least 2"),
        ({"clients": 10_001}, "smaller groups"),
        ({"length": 2**28 + 1}, "in parts"),
        ({"bound": 0}, "bound"),
        ({"bound": 1.5}, "whole number"),
        ({"noise": math.nan}, "noise"),
        ({"corrupt": 1}, "corrupt"),
        ({"dropout": -0.1}, "dropout"),
        ({"privacy_failure": 0}, "privacy_failure"),
        ({"round_id": ""}, "round_id"),
        ({"corrupt": 0.4, "dropout": 0.4}, "fewer than 2 honest"),
        ({"clients": 2000, "corrupt": 0.45, "dropout": 0.45}, "more than 512 neighbours"),
    ],
)
def test_impossible_terms_are_refused_with_the_reason(changes, reason):
    with pytest.raises(SettingError, match=reason):
        terms_for(**changes)


def test_every_field_is_in_the_digest():
    terms = terms_for(noise=1)
    nudged = {"round_id": "other", "clients": 6, "length": 7, "bound": 999}
    for name, value in asdict(terms).items():
        assert replace(terms, **{name: nudged.get(name) or value * (1 + 1e-9)}).digest != terms.digest, name
    assert replace(terms, noise=0, bound=terms.limit).digest != terms.digest
    assert terms_for(noise=-0.0).digest == terms_for().digest


def test_numpy_numbers_make_the_same_terms():
    assert terms_for(np.int16(5), bound=np.int16(30_000)).digest == terms_for(5, bound=30_000).digest


def test_the_package_imports_neither_torch_nor_scipy():
    code = "import sys, hushgrad.federated.secure; sys.exit(bool({'torch', 'scipy'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
