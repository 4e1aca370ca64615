from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

import hushgrad as hg
from hushgrad.data import Population
from hushgrad.tasks.partition import class_count, partition

SCHEMES = ["iid", "equal", "dirichlet:0.5", "shards:2"]


def task_of(data, **settings):
    return hg.Task(lambda: torch.nn.Linear(1, 1), torch.optim.SGD, data, lambda model, batch: 0, **settings)


def numbered(count, classes=10):
    """Each example's input is its row."""
    return torch.arange(count), torch.randint(classes, (count,))


def homes(clients):
    return {row: client for client, (rows, _) in enumerate(clients) for row in rows.tolist()}


def label_counts(clients):
    return np.array([labels.bincount(minlength=10).tolist() for _, labels in clients])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_example_goes_to_one_client_and_the_seed_decides_which(scheme):
    task = task_of(numbered(500))
    clients = partition(task, 7, scheme)
    assert torch.cat([rows for rows, _ in clients]).sort().values.tolist() == list(range(500))
    assert all(torch.equal(task.data[1][rows], labels) for rows, labels in clients)
    assert clients.sizes.tolist() == [len(rows) for rows, _ in clients]
    assert homes(clients) == homes(partition(task, 7, scheme)) != homes(partition(task, 7, scheme, seed=1))
    assert clients.units is None
    assert clients.not_covered


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_units_examples_stay_together(scheme):
    patients = np.array([f"p{number}" for number in torch.randint(80, (400,)).tolist()])
    clients = partition(task_of(numbered(400), units=hg.Units(patients, cap=3, name="patient")), 6, scheme)
    assert clients.sizes.sum() == len(set(patients))
    for (rows, labels), units, size in zip(clients, clients.units, clients.sizes, strict=True):
        assert units.ids.tolist() == patients[rows.numpy()].tolist()
        population = Population((rows, labels), units)
        assert (len(population), population.unit, units.cap) == (size, "patient", 3)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_removing_a_unit_moves_no_other_unless_the_guarantee_says_so(scheme):
    (rows, labels), units = numbered(600), torch.arange(600) // 2
    before = partition(task_of((rows, labels), units=units), 8, scheme)
    after = partition(task_of((rows[2:], labels[2:]), units=units[2:]), 8, scheme)
    moved = not homes(after).items() <= homes(before).items()
    assert moved == ("would move" in "".join(before.not_covered)) == (scheme == "equal")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_changing_a_label_moves_no_other_example(scheme):
    rows, labels = numbered(600)
    before = homes(partition(task_of((rows, labels)), 8, scheme))
    after = homes(partition(task_of((rows, torch.where(rows == 0, (labels + 1) % 10, labels))), 8, scheme))
    assert {row for row in before if before[row] != after[row]} <= {0}


def test_iid_sizes_are_binomial_and_equal_ones_are_equal():
    task = task_of(numbered(20_001))
    assert partition(task, 1000, "iid").sizes.var() == pytest.approx(20, rel=0.15)
    assert set(partition(task, 1000, "equal").sizes) == {20, 21}


@pytest.mark.parametrize("alpha", [0.2, 2])
def test_each_labels_shares_vary_as_dirichlets_do(alpha):
    counts = label_counts(partition(task_of(numbered(60_000)), 100, f"dirichlet:{alpha}"))
    assert (counts / counts.sum(0)).var() == pytest.approx(0.01 * 0.99 / (100 * alpha + 1), rel=0.3)


@pytest.mark.parametrize(("count", "each"), [(10, 1), (7, 3), (50, 2)])
def test_a_client_holds_no_more_labels_than_shards(count, each):
    held = (label_counts(partition(task_of(numbered(3000)), count, f"shards:{each}")) > 0).sum(1)
    assert (held.min() >= 1, held.max()) == (True, each)


def test_a_unit_goes_by_its_commonest_label():
    labels = torch.tensor([0, 1, 1] * 20 + [0, 0, 1] * 20)
    clients = partition(task_of((torch.arange(120), labels), units=torch.arange(120) // 3), 2, "shards:1")
    assert sorted(rows.tolist() for rows, _ in clients) == [list(range(60)), list(range(60, 120))]


def test_every_form_of_data_is_dealt_alike():
    rows, labels = numbered(60)
    expected = [part.tolist() for part, _ in partition(task_of((rows, labels)), 4, "dirichlet")]
    scored = task_of({"x": rows, "outcome": labels}, scores=lambda model, batch: (None, batch["outcome"]))
    for task in (task_of({"x": rows, "label": labels}), scored):
        assert [part["x"].tolist() for part in partition(task, 4, "dirichlet")] == expected
    backwards = Subset(TensorDataset(rows.flip(0), labels.flip(0)), range(59, -1, -1))
    for data in (TensorDataset(rows, labels), backwards):
        assert [part.tolist() for part, _ in partition(task_of(data), 4, "dirichlet")] == expected
    ragged = [(torch.full((1 + row % 3,), row), int(labels[row])) for row in range(60)]
    assert [[x[0] for x, _ in part] for part in partition(task_of(ragged), 4, "dirichlet")] == expected


def test_the_class_count_is_the_models_whatever_labels_occur():
    task = hg.Task(lambda: torch.nn.Linear(1, 7), torch.optim.SGD, (torch.ones(4, 1), torch.arange(4)), lambda m, b: 0)
    assert class_count(task) == 7
    assert class_count(task_of(task.data, description={"class_names": list("abcde")})) == 5
    with pytest.raises(hg.SettingError, match="class_names"):
        class_count(task_of(task.data))


def test_a_dataset_is_not_read_until_a_record_is_asked_for():
    reads = []

    class Logged:
        def __len__(self):
            return 1_000_000

        def __getitem__(self, index):
            reads.append(index)

    clients = partition(task_of(Logged()), 500_000, "equal")
    assert (len(clients), len(clients[10:20]), len(clients[-1]), reads) == (500_000, 10, 2, [])
    clients[-1][0]
    assert reads == [clients.rows(499_999)[0]]


def test_an_empty_client_keeps_the_structure():
    clients = partition(task_of((torch.randn(30, 2, 3), torch.zeros(30).long())), 30, "dirichlet:0.01")
    inputs, labels = clients[clients.sizes.argmin()]
    assert (inputs.shape, labels.dtype) == ((0, 2, 3), torch.int64)


def test_a_column_makes_a_client_of_each_value():
    data = {"x": torch.arange(5), "site": ["b", "a", "b", "c", "a"]}
    for clients in (
        partition(task_of(data), scheme="column:site"),
        partition(task_of(data, groups="site"), 3, "column"),
        partition(task_of(data), scheme="column", column=[2, 1, 2, 3, 1]),
    ):
        assert [client["x"].tolist() for client in clients] == [[1, 4], [0, 2], [3]]
    with pytest.raises(hg.SettingError, match="makes 3 clients"):
        partition(task_of(data), 2, "column:site")


def test_a_unit_at_more_sites_than_declared_is_refused():
    task = task_of({"x": torch.arange(4), "site": [0, 0, 1, 2], "patient": [7, 8, 7, 7]}, units="patient")
    with pytest.raises(hg.DataError, match="one patient's examples at more clients than sites, which is 2"):
        partition(task, scheme="column:site", sites=2)
    assert partition(task, scheme="column:site", sites=3).sizes.tolist() == [2, 1, 1]


@pytest.mark.parametrize(
    ("clients", "scheme", "message"),
    [
        (None, "iid", "clients must be a whole number"),
        (101, "iid", "at most the 100 units"),
        (4, "random", "must be one of"),
        (4, "iid:2", "takes no setting"),
        (4, "dirichlet:0", "alpha must be"),
        (4, "dirichlet:x", "alpha must be"),
        (4, "shards:1.5", "whole number"),
        (4, "shards:2", "one for each of the 10 labels"),
        (4, "shards:1000000000000", "at most one for each"),
        (4, "column", "needs a column"),
    ],
)
def test_bad_settings_are_refused(clients, scheme, message):
    with pytest.raises(hg.SettingError, match=message):
        partition(task_of(numbered(100)), clients, scheme)


@pytest.mark.parametrize("labels", [None, torch.rand(20), torch.zeros(20, 3)])
def test_dealing_by_label_needs_one_class_for_each_example(labels):
    task = task_of(torch.randn(20, 2))
    with pytest.raises(hg.DataError, match="label"):
        partition(task if labels is None else replace(task, data=(task.data, labels)), 2, "dirichlet")
