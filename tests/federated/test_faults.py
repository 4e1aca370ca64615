import math
from collections import namedtuple

import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from hushgrad.data.records import as_records
from hushgrad.errors import DataError, SettingError
from hushgrad.federated.faults import FAULTS, Faults
from hushgrad.randomness import Keystream

X = torch.randn(4, 2)
Y = torch.tensor([0, 1, 4, -100])
Pair = namedtuple("Pair", "x y")


@pytest.mark.parametrize(
    ("kind", "strength", "factor"),
    [("sign-flip", None, -1), ("sign-flip", 3, -3), ("scale", None, 10), ("nan", None, math.nan)],
)
def test_only_the_faulty_clients_updates_are_multiplied(kind, strength, factor):
    updates = torch.randn(3, 5)
    sent = Faults(kind, clients=[7, 2], strength=strength).corrupt_updates(updates, [0, 7, 1])
    torch.testing.assert_close(sent, updates * torch.tensor([[1], [factor], [1]]), equal_nan=True)


@pytest.mark.parametrize("kind", FAULTS)
def test_chunks_are_corrupted_like_the_whole_and_the_original_is_left(kind):
    faults = Faults(kind, clients=3, classes=2)
    updates = torch.randn(5, 9)
    noise_stds = torch.rand(5)
    before = updates.clone()
    parts = [faults.corrupt_updates(updates[[i]], [i], noise_stds[[i]]) for i in range(5)]
    torch.testing.assert_close(torch.cat(parts), faults.corrupt_updates(updates, range(5), noise_stds), equal_nan=True)
    assert torch.equal(updates, before)
    assert torch.equal(torch.cat(parts), before) != faults.alters_updates


@pytest.mark.parametrize("known", [True, False])
def test_colluders_keep_an_honest_length_and_their_own_noise(known):
    noise_stds = torch.tensor([2.0, 0.5])
    updates = noise_stds[:, None] * torch.randn(2, 200_000)
    sent = Faults("collude", clients=2).corrupt_updates(updates, [0, 1], noise_stds if known else None)
    torch.testing.assert_close(sent.norm(dim=1), updates.norm(dim=1), rtol=0.003, atol=0)
    torch.testing.assert_close(sent.mean(1), -0.3 * noise_stds, rtol=0.03, atol=0)
    assert sent.corrcoef()[0, 1].abs() < 0.01


@pytest.mark.parametrize(
    ("data", "field"),
    [
        ((X, Y), 1),
        (Pair(X, Y), 1),
        ({"x": X, "labels": Y}, "labels"),
        (TensorDataset(X, Y), 1),
        (Subset(TensorDataset(X, Y), range(4)), 1),
        ([(x, int(y)) for x, y in zip(X, Y, strict=True)], 1),
    ],
)
def test_labels_are_flipped_in_any_form_of_data(data, field):
    faults = Faults("label-flip", clients=1, classes=5)
    (batch,) = as_records(faults.corrupt_data(0, data)).batches(4, torch.device("cpu"))
    assert (batch[field].tolist(), batch[field].dtype) == ([4, 3, 0, -100], torch.int64)
    assert Y.tolist() == [0, 1, 4, -100]
    assert faults.corrupt_data(1, data) is data


@pytest.mark.parametrize("data", [X, {"x": X, "outcome": Y}, (X, ["a", "b", "c", "d"])])
def test_data_without_numbered_labels_cannot_be_flipped(data):
    with pytest.raises(DataError, match="Flipping labels needs"):
        Faults("label-flip", clients=1, classes=2).corrupt_data(0, data)


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_clients_drop_at_the_stated_rate(dropout):
    faults = Faults(dropout=dropout)
    stream = Keystream(0)
    assert sum(faults.drops(0, stream) for _ in range(3000)) / 3000 == pytest.approx(dropout, rel=0.1)


@pytest.mark.parametrize("clients", [5, [4], torch.tensor([0, 4])])
def test_a_faulty_client_must_exist(clients):
    Faults("nan", clients=clients).check(5)
    with pytest.raises(SettingError, match="Client 4 is to be faulty"):
        Faults("nan", clients=clients).check(4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kind": "lazy", "clients": 1}, "must be one of"),
        ({"clients": 1}, "must be one of"),
        ({"kind": "nan"}, "has no clients"),
        ({"kind": "nan", "clients": 0.2}, "whole number"),
        ({"kind": "nan", "clients": [-1]}, "whole number"),
        ({"kind": "nan", "clients": 1, "strength": 2}, "strength belongs"),
        ({"kind": "collude", "clients": 1, "strength": 2}, "at most 1"),
        ({"kind": "scale", "clients": 1, "strength": math.nan}, "above 0"),
        ({"kind": "label-flip", "clients": 1}, "classes"),
        ({"dropout": 1}, "below 1"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(SettingError, match=message):
        Faults(**settings)
