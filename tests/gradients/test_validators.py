"""BatchNorm and its remedies, set-ups that are refused by name, sparse inputs, and errors on a batch of one."""

import copy
import subprocess
import sys

import pytest
import scipy.sparse
import torch
import torch.nn.functional as F
from reference import assert_near, clipped_sum, engine_sum, examples_of, flat, gradients_by_loop, uneven_loss
from torch import nn, randn

import hushgrad as hg
from hushgrad.data import Population, records
from hushgrad.data.fingerprints import fingerprints
from hushgrad.federated.local import CohortTrainer
from hushgrad.randomness import Keystream


class NormThenActivation(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels)
        self.drop = nn.Dropout()
        self.act = nn.PReLU()

    def forward(self, x):
        return self.act(self.drop(super().forward(x)))


class NormThenFunction(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


class ActivationThenNorm(NormThenActivation):
    def forward(self, x):
        return nn.BatchNorm2d.forward(self, self.act(x))


def test_a_replacement_keeps_the_layers_inside_a_subclass():
    model, x = nn.Sequential(NormThenActivation(8)).eval(), randn(2, 8, 3, 3)
    parameters = dict(model.named_parameters())
    assert hg.replace_batch_norm(model) == {"0": "NormThenActivation(8) -> GroupNorm(2, 8), Dropout, PReLU"}
    assert all(parameter is parameters[name] for name, parameter in model.named_parameters())
    torch.testing.assert_close(model(x), F.leaky_relu(F.group_norm(x, 2), 0.25))


@pytest.mark.parametrize("kind", [NormThenFunction, ActivationThenNorm])
def test_a_subclass_that_does_anything_else_is_refused_and_nothing_is_replaced(kind):
    model = nn.Sequential(nn.BatchNorm2d(8), kind(8))
    with pytest.raises(hg.ModelError, match=f"{kind.__name__} '1' does more"):
        hg.replace_batch_norm(model)
    assert type(model[0]) is nn.BatchNorm2d


def test_eval_mode_is_named_first_for_a_frozen_or_pretrained_layer():
    pretrained = nn.BatchNorm1d(3)
    pretrained(randn(9, 3))
    for layer, first in (
        (pretrained, True),
        (nn.BatchNorm1d(3).requires_grad_(False), True),
        (nn.BatchNorm1d(3), False),
    ):
        with pytest.raises(hg.ModelError) as refusal:
            hg.ClippedGradient(nn.Sequential(layer), uneven_loss, clip=1)
        assert (str(refusal.value).index("eval mode") < str(refusal.value).index("GroupNorm")) == first


@pytest.mark.filterwarnings("error::hushgrad.SlowPathWarning")
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.RMSprop])
def test_clients_may_normalise_over_their_own_minibatches(optimizer):
    def loss(model, x):
        return model(x).sin().sum(1)

    norm = nn.BatchNorm1d(4, track_running_stats=False)
    model = nn.Sequential(nn.Linear(3, 4, bias=False), norm, nn.Linear(4, 2)).double()
    clients = [randn(size, 3).double() for size in (5, 5, 1)]
    trainer = CohortTrainer(model, loss, lambda weights: optimizer(weights, lr=0.01), hg.LocalTraining(epochs=2))
    found = {
        int(i): row
        for part in trainer.updates(clients, Keystream(0))
        for i, row in zip(part.positions, part.dense(), strict=True)
    }
    for index, x in enumerate(clients):
        own = copy.deepcopy(model)
        stepper = optimizer(own.parameters(), lr=0.01)
        for _ in range(2):
            stepper.zero_grad()
            loss(own, x.expand(2, 3) if len(x) == 1 else x).mean().backward()
            stepper.step()
        assert_near(found[index], (flat(model.state_dict()) - flat(own.state_dict())))


SHARDED = """
import torch, torch.distributed as dist, hushgrad as hg
from torch.distributed._composable import replicate
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
for wrap in (replicate, fully_shard):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    wrap(model[0])
    try:
        hg.ClippedGradient(model, print, clip=1)
    except hg.ModelError as error:
        print(error)
"""


def test_a_model_that_was_replicated_or_sharded_in_place_is_refused():
    lines = subprocess.run([sys.executable, "-c", SHARDED], capture_output=True, text=True, check=True).stdout
    assert lines.count("replicated or sharded") == 2


def test_offloaded_weights_and_another_default_device_are_refused():
    with pytest.raises(hg.ModelError, match="device_map"):
        hg.ClippedGradient(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, device="meta")), uneven_loss, clip=1)
    model = nn.Linear(2, 2)
    with torch.device("meta"), pytest.raises(hg.ModelError, match="set_default_device"):
        hg.ClippedGradient(model, uneven_loss, clip=1)


@pytest.mark.filterwarnings("ignore:Sparse CS", "error::hushgrad.SlowPathWarning")
@pytest.mark.parametrize(
    "form",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_sparse_csc,
        lambda x: x.to_sparse(1),
        lambda x: scipy.sparse.csr_matrix(x.numpy()),
        lambda x: (scipy.sparse.lil_array(x.numpy()),),
        lambda x: [row.to_sparse() for row in x],
    ],
)
def test_sparse_data_gives_the_sum_of_its_dense_form(form, monkeypatch):
    monkeypatch.setattr(records, "_READ_BYTES", 100)
    model, x = nn.Linear(6, 2), randn(11, 6) * (torch.rand(11, 6) < 0.3)
    x[4] = 0
    chosen = torch.tensor([0, 3, 4, 5, 6, 9, 10])
    found = hg.ClippedGradient(model, uneven_loss, clip=1).of_batch(Population(form(x)).batch(chosen, Keystream(0)))
    assert_near(flat(found.gradients), clipped_sum(gradients_by_loop(model, uneven_loss, examples_of(x[chosen])), 1))


def test_an_error_in_the_loss_says_that_batches_hold_one_example():
    def loss(model, batch):
        return F.binary_cross_entropy_with_logits(model(batch[0]).squeeze(), batch[1], reduction="none")

    with pytest.raises(ValueError, match="batch of one example"):
        engine_sum(nn.Linear(3, 1), loss, (randn(4, 3), torch.ones(4)))


def test_a_fingerprint_ignores_the_order_of_named_fields_but_not_which_holds_what():
    record = {"x": torch.ones(2), "more": {"y": 1, "z": 2}, "a": "one", "b": "two"}
    reordered = {"b": "two", "more": {"z": 2, "y": 1}, "a": "one", "x": torch.ones(2)}
    swapped = [record | {"more": {"z": 1, "y": 2}}, record | {"a": "two", "b": "one"}]
    own, same, *others = (
        fingerprints(records.as_records([each]), sort_fields=True)[0] for each in (record, reordered, *swapped)
    )
    assert own == same
    assert own not in others


def test_the_fingerprints_that_checkpoints_store_do_not_change():
    stored = [{"x": torch.ones(2), "label": 1}, {"x": torch.ones(2), "note": "a"}, {"n": "b", "a": "c"}]
    found = [fingerprints(records.as_records([each]))[0] for each in stored]
    assert found == [5296009427751254109, -4741526630505282878, -2634750858639613560]


def test_records_that_differ_only_in_text_have_different_fingerprints():
    first, second, third = fingerprints(records.as_records([(1, "a"), (1, "b"), (1, "a")]))
    assert first == third != second
