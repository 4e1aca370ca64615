"""Contract rules 3 and 4: an example is the same whatever is drawn with it, and however it is stored or read."""

import collections
import dataclasses
import functools
import pickle

import numpy as np
import pytest
import torch
from reference import assert_near, clipped_sum, gradients_by_loop
from runs import classification_loss, classifier_run, separable
from torch import nn
from torch.utils.data import Subset, TensorDataset

import hushgrad as hg
from hushgrad.data import records
from hushgrad.randomness.generators import generators_in

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    y: int


def full_batch_sum(model, data, loss, count, **settings):
    run = classifier_run(
        model,
        torch.optim.SGD(model.parameters(), 0),
        data,
        loss,
        batch_size=count,
        steps=1,
        noise_multiplier=1e-9,
        **settings,
    )
    run.fit(progress=False)
    return torch.cat([p.grad.flatten() for p in model.parameters()]).double() * count


def by_key(model, batch):
    return classification_loss(model, (batch["x"], batch["y"]))


def by_attribute(model, batch):
    return classification_loss(model, (batch.x, batch.y))


class OneBuffer:
    def __init__(self, x, y):
        self.x, self.y, self.buffer = x, y, np.zeros(4, np.float32)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.buffer[:] = self.x[index].numpy()
        return self.buffer, self.y[index]


FORMS = {
    "tuple": lambda x, y: ((x, y), classification_loss),
    "arrays": lambda x, y: ((x.numpy(), y.numpy()), classification_loss),
    "dict": lambda x, y: ({"x": x, "y": y}, by_key),
    "named tuple": lambda x, y: (Pair(x, y), by_attribute),
    "tensor dataset": lambda x, y: (TensorDataset(x, y), classification_loss),
    "subset": lambda x, y: (
        Subset(TensorDataset(x.repeat(2, 1), y.repeat(2)), range(5, 25)),
        classification_loss,
    ),
    "list of tuples": lambda x, y: (list(zip(x, y.tolist(), strict=True)), classification_loss),
    "dicts of lists": lambda x, y: (
        [{"x": a.tolist(), "y": int(b), "id": f"p{a}", "extra": None} for a, b in zip(x, y, strict=True)],
        by_key,
    ),
    "dataclasses": lambda x, y: (list(map(Record, x, y.numpy())), by_attribute),
    "a reused buffer": lambda x, y: (OneBuffer(x, y), classification_loss),
}


@pytest.mark.filterwarnings("error::hushgrad.SlowPathWarning")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_the_same_sum(form):
    model, (x, y) = nn.Linear(4, 2), separable(20)
    alone = gradients_by_loop(model, classification_loss, zip(x.split(1), y.split(1), strict=True))
    assert_near(full_batch_sum(model, *FORMS[form](x, y), 20), clipped_sum(alone, 1.0))


def sentences(count=12):
    return [{"tokens": torch.randint(1, 9, (length,)).tolist()} for length in torch.randint(1, 7, (count,))]


def padding_would_show(model, batch):
    return model(batch["tokens"]).mean(1).square().sum(1)


@pytest.mark.parametrize(("workers", "read_bytes"), [(0, 1 << 20), (0, 50), (2, 1 << 20)])
def test_records_of_different_lengths_are_never_padded(workers, read_bytes, monkeypatch):
    monkeypatch.setattr(records, "_READ_BYTES", read_bytes)
    model, data = nn.Embedding(9, 3), sentences()
    alone = gradients_by_loop(model, padding_would_show, [{"tokens": torch.tensor([r["tokens"]])} for r in data])
    assert_near(full_batch_sum(model, data, padding_would_show, 12, workers=workers), clipped_sum(alone, 1.0))


def test_workers_do_not_change_which_batches_are_drawn():
    def trained(workers):
        torch.manual_seed(0)
        model = nn.Embedding(9, 3)
        settings = {"batch_size": 2, "steps": 8, "insecure_seed": 3, "workers": workers}
        classifier_run(model, None, sentences(), padding_would_show, **settings).fit()
        return model.weight

    assert torch.equal(trained(0), trained(2))


def test_a_dataset_can_be_sent_to_a_spawned_worker():
    sent = pickle.loads(
        pickle.dumps(records.as_records(hg.pad_to_buckets(sentences(), lengths=[8], fill={"tokens": 0})))
    )
    assert [len(group) for group in sent.groups(torch.arange(5))] == [5]


def test_a_generator_is_found_however_a_dataset_holds_it():
    owned = [np.random.default_rng(seed) for seed in range(3)]
    dataset = Record(functools.partial(print, source=owned[0]), [owned[1].normal, {"deep": [[owned[2]]]}])
    for _ in range(8):
        dataset = Subset(dataset, [0])
    assert set(map(id, generators_in(dataset))) == set(map(id, owned))


def test_a_record_is_padded_to_its_own_bucket():
    data = [{"ids": [5] * length, "labels": torch.ones(length, 2), "y": 1} for length in (0, 2, 3)]
    padded = hg.pad_to_buckets(data, lengths=(4, 2), fill={"ids": 0, "labels": -100})
    assert [padded[i]["ids"].tolist() for i in range(len(padded))] == [[0, 0], [5, 5], [5, 5, 5, 0]]
    assert padded[0]["ids"].dtype == torch.int64
    assert padded[2]["labels"][2:].tolist() == [[1, 1], [-100, -100]]
    assert padded[2]["y"] == 1


@pytest.mark.parametrize(
    ("lengths", "fill", "message"),
    [
        ((2,), {"ids": 0}, "longer"),
        ((4,), {"id": 0}, "'id'"),
        ((4,), {"y": 0}, "single"),
        ((), {"ids": 0}, "lengths"),
    ],
)
def test_padding_that_cannot_work_is_refused(lengths, fill, message):
    with pytest.raises(hg.HushgradError, match=message):
        hg.pad_to_buckets([{"ids": [1, 2, 3], "y": 0}], lengths=lengths, fill=fill)[0]


def test_tensors_in_memory_are_not_read_item_by_item(monkeypatch):
    monkeypatch.delattr(TensorDataset, "__getitem__")
    assert classifier_run(data=TensorDataset(*separable())).fit().steps_taken == 3
