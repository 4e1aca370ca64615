"""What is promised to whom, what is refused, and what a client enforces for itself."""

import json
import math

import dp_accounting
import pytest
import safetensors.torch
import torch
from dp_accounting.pld import PLDAccountant
from federations import CENTRAL, LOCAL, MODELS, NOISELESS, SILOS, federation, projection, sgd, updates_seen
from runs import classification_loss, separable
from torch import nn

import hushgrad as hg
from hushgrad.data import Population
from hushgrad.federated.aggregators import Mean
from hushgrad.federated.clients import Setup
from hushgrad.federated.messages import Reply, Request
from hushgrad.federated.terms import FederationSettings
from hushgrad.federated.trust import resolve_terms
from hushgrad.training.optimizer import OptimizerStep


def reference_epsilon(*events, delta=1e-5):
    accountant = PLDAccountant(value_discretization_interval=1e-3)
    for event in events:
        step = dp_accounting.GaussianDpEvent(event.noise.noise_multiplier)
        accountant.compose(dp_accounting.PoissonSampledDpEvent(event.sampling.rate, step), event.steps)
    return accountant.get_epsilon(delta)


def test_under_central_trust_epsilon_is_amplified_and_binds_readers_only():
    guarantee = federation(clients=[separable(2)] * 100, **CENTRAL, epsilon=2, cohort_size=10, rounds=20).guarantee
    (event,) = guarantee.events
    assert (event.sampling.rate, event.steps, guarantee.unit) == (0.1, 20, "client")
    assert guarantee.against_readers.epsilon == pytest.approx(reference_epsilon(event), abs=0.02)
    assert 1.99 < guarantee.epsilon == guarantee.against_readers.epsilon <= 2
    assert guarantee.against_server.epsilon == math.inf


def test_under_local_trust_epsilon_binds_the_server_and_nobody_gets_amplification():
    run = federation(clients=[separable(2)] * 100, **LOCAL, epsilon=2, cohort_size=10, rounds=25)
    guarantee, (event,) = run.guarantee, run.guarantee.events
    assert (event.sampling.rate, event.steps, guarantee.adjacency) == (1, 3, "zero-out")
    assert guarantee.against_server.epsilon == pytest.approx(reference_epsilon(event), abs=0.02)
    assert 1.99 < guarantee.against_readers.epsilon == guarantee.against_server.epsilon <= 2
    spent = [step.spent for step in run]
    assert spent[0] == spent[9] < spent[10] < spent[-1] == pytest.approx(guarantee.epsilon)


@pytest.mark.parametrize(("adjacency", "multiplier"), [("zero-out", 1.5), ("replace", 3)])
def test_laplace_noise_gives_a_pure_epsilon(adjacency, multiplier):
    run = federation(**LOCAL, noise="laplace", epsilon=2, adjacency=adjacency)
    assert (run.guarantee.delta, run.guarantee.epsilon, run.noise_multiplier) == pytest.approx((0, 2, multiplier))


def test_each_silo_has_its_own_rate_and_noise():
    silos, local = [separable(size) for size in (50, 0, 400)], hg.LocalTraining(steps=2, batch_size=25)
    guarantee = federation(clients=silos, **SILOS, epsilon=[1, 9, 2], local=local).fit(progress=False).guarantee
    events = [site.events[0] for site in guarantee.sites]
    assert [(event.sampling.rate, event.steps) for event in events] == [(0.5, 6), (0.0625, 6)]
    assert [reference_epsilon(event) for event in events] == pytest.approx([1, 2], abs=0.02)
    assert 1.99 < guarantee.against_server.epsilon <= 2


@pytest.mark.parametrize("model", [LOCAL, SILOS], ids=["local", "silos"])
def test_a_person_at_two_sites_is_covered_at_both(model):
    guarantee = federation(**model, epsilon=2, sites_per_person=2).guarantee
    assert guarantee.sites_per_person == 2
    assert reference_epsilon(*guarantee.events * 2) == pytest.approx(2, abs=0.02)


def test_a_person_at_two_clients_of_a_trusted_server_needs_twice_the_noise():
    one, two = (federation(**CENTRAL, epsilon=2, sites_per_person=sites) for sites in (1, 2))
    assert two.noise_multiplier == pytest.approx(2 * one.noise_multiplier, rel=0.01)
    assert two.guarantee.epsilon <= 2


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        *[({**CENTRAL, "aggregator": rule}, "scaled to what one") for rule in ("median", "trimmed-mean", "krum")],
        *[({**CENTRAL, "aggregator": rule}, "scaled to what one") for rule in ("multi-krum", "noise-aware")],
        ({"protect": "record", "trust": "central"}, "one record can change a silo's whole update"),
        ({"protect": "user", "trust": "local"}, "protect must be one of"),
        ({**LOCAL, "adjacency": "add-remove"}, "sees who takes part"),
        ({**SILOS, "dataset_size": 100}, "sees who takes part"),
        ({**CENTRAL, "noise": "laplace"}, "trust 'local'"),
        ({**LOCAL, "noise": "laplace", "clip": hg.PerLayerClip()}, "L1 norm"),
        ({**CENTRAL, "participations": 2}, "participations is for"),
        ({**CENTRAL, "units": "patient"}, "the unit is the client"),
        ({**LOCAL, "ledger": [None] * 6}, "one ledger"),
        ({**CENTRAL, "cohort_size": 7}, "at most the number of clients"),
        ({**CENTRAL, "rounds": 0}, "rounds must be"),
        ({**LOCAL, "delta": 0.2}, "below 1/N"),
        ({**LOCAL, "epsilon": 1, "noise_multiplier": 1}, "exactly one"),
        ({**SILOS, "epsilon": [1, 2]}, "each of the 6 silos"),
        ({**SILOS, "units": torch.arange(20)}, "each of the 6 silos"),
        ({**SILOS, "aggregator": "krum", "cohort_size": 3}, "at least 5"),
        ({**SILOS, "aggregator": "noise-aware", "client_optimizer": torch.optim.Adam}, "must know how much noise"),
        ({**CENTRAL, "server_optimizer": lambda parameters: sgd(1)(parameters[:1])}, "does not hold"),
        ({**CENTRAL, "server_optimizer": "adam"}, "must be an optimizer"),
        ({**CENTRAL, "clients": []}, "empty"),
        ({**CENTRAL, "clients": separable()}, "each client's data"),
        ({**CENTRAL, "clients": iter([])}, "each client's data"),
    ],
)
def test_what_makes_no_sense_is_refused_with_the_reason(settings, reason):
    with pytest.raises(hg.HushgradError, match=reason):
        federation(**settings)


def test_a_hopeless_run_is_flagged_before_it_starts():
    with pytest.warns(hg.UtilityWarning, match="hopeless"):
        hg.FederatedTraining(nn.Linear(4, 2), [separable(2)] * 5, classification_loss, **LOCAL, epsilon=0.1)


def lone_client(model, number=2, rows=None, **settings):
    """One client of five, as on a machine of its own, and a request that fits it."""
    rows = torch.zeros(4, 20_000) if rows is None else rows
    network, loss = projection(rows.shape[1])
    terms = resolve_terms(
        FederationSettings(**model, **{"rounds": 3, "noise_multiplier": 2, **settings}), 5, [len(rows)] * 5
    )
    setup, request = Setup(network, loss, sgd(1)), Request(0, {"weight": torch.zeros(1, rows.shape[1])})
    return terms.build_clients(setup, {number: Population(rows) if model is SILOS else rows}, {}), request


@pytest.mark.parametrize("model", [LOCAL, SILOS], ids=["local", "silos"])
def test_a_client_stops_at_its_own_count_however_often_it_is_asked(model):
    client, request = lone_client(model)
    assert [len(list(client.answer(request, [2, 2]))) for _ in range(5)] == [1, 1, 1, 0, 0]
    restarted, _ = lone_client(model)
    restarted.load_state_dict(client.state_dict())
    assert not list(restarted.answer(request, [2]))


@pytest.mark.parametrize("asked", [1e-6, 50.0])
def test_a_clients_noise_follows_the_threshold_that_clips_it(asked):
    for clip, threshold in ((0.5, 0.5), (hg.AdaptiveClip(0.5), asked)):
        client, request = lone_client(LOCAL, clip=clip, rows=torch.full((1, 20_000), 1e3))
        (reply,) = client.answer(Request(0, request.weights, asked), [2])
        assert 0.97 * 2 * threshold < reply.updates.std() < 1.1 * 2 * threshold
        assert reply.updates.mean().abs() < 0.08 * threshold


def test_a_request_has_no_say_in_the_noise():
    header = {"kind": "request", "format_version": 1, "round": 0, "threshold": None, "noise_multiplier": 0}
    data = safetensors.torch.save({"header": torch.tensor(list(json.dumps(header).encode()), dtype=torch.uint8)})
    with pytest.raises(hg.DataError, match="nothing else"):
        Request.from_bytes(data)


@pytest.mark.parametrize("model", [LOCAL, SILOS], ids=["local", "silos"])
def test_weights_that_are_not_finite_get_no_data_out(model):
    client, request = lone_client(model, rows=torch.ones(4, 3), noise_multiplier=NOISELESS, clip=0.5)
    (reply,) = client.answer(Request(0, {"weight": request.weights["weight"] + math.nan}), [2])
    assert not reply.updates.nan_to_num().any()


@pytest.mark.parametrize("model", [LOCAL, SILOS], ids=["local", "silos"])
def test_an_untrusted_server_gets_no_count_and_no_loss(model):
    client, request = lone_client(model, weight_cap=10)
    (reply,) = client.answer(request, [2])
    assert set(safetensors.torch.load(reply.to_bytes())) <= {"header", "clients", "updates", "votes"}
    assert reply.votes is None or not reply.votes.any()


def test_a_clients_weight_does_not_show_in_its_noise():
    for examples in (1, 10):
        client, request = lone_client(LOCAL, rows=torch.zeros(examples, 20_000), weight_cap=10, clip=0.5)
        assert next(client.answer(request, [2])).updates.std() == pytest.approx(1, rel=0.03)


def server_for(model, width, **settings):
    network, loss = projection(width)
    terms = resolve_terms(FederationSettings(**model, rounds=3, noise_multiplier=NOISELESS, **settings), 5, [4] * 5)
    optimizing = OptimizerStep(sgd(1)(network.parameters()), None)
    return terms.build_server(Setup(network, loss, sgd(1)), optimizing, Mean()), network


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_separate_clients_that_exchange_bytes_train_as_the_simulation_does(model):
    data = list(torch.randn(5, 4, 6))
    server, network = server_for(model, 6, clip=0.5)
    clients = [lone_client(model, k, rows, noise_multiplier=NOISELESS, clip=0.5)[0] for k, rows in enumerate(data)]
    for _ in range(3):
        request, cohort = server.invite()
        sent = [r.to_bytes() for k in cohort for r in clients[k].answer(Request.from_bytes(request.to_bytes()), [k])]
        server.conclude(map(Reply.from_bytes, sent))
    simulated, loss = projection(6)
    run = federation(simulated, data, loss, **model, noise_multiplier=NOISELESS, clip=0.5, client_optimizer=sgd(1))
    run.fit(progress=False)
    assert network.weight.norm() > 0.1
    torch.testing.assert_close(network.weight, simulated.weight)


@pytest.mark.parametrize("model", [CENTRAL, LOCAL], ids=["central", "local"])
@pytest.mark.parametrize(("senders", "width"), [([[1], [1]], 6), ([[1, 1]], 6), ([[9]], 6), ([[1]], 5)])
def test_the_server_refuses_replies_that_are_repeated_uninvited_or_misshapen(model, senders, width):
    server, network = server_for(model, 6)
    server.invite()
    ids = list(map(torch.tensor, senders))
    with pytest.raises(hg.DataError):
        server.conclude(Reply(k, torch.ones(len(k), width), examples=k, losses=k * 1.0) for k in ids)
    assert not network.weight.any()


def test_a_reply_that_misses_its_round_is_refused():
    server, _ = server_for(CENTRAL, 6)
    server.invite()
    server.conclude([])
    with pytest.raises(hg.DataError, match="not invited"):
        server.conclude([Reply(torch.tensor([1]), torch.ones(1, 6), examples=torch.tensor([1]), losses=torch.ones(1))])


def test_damaged_messages_get_a_clear_error():
    data = Request(0, {"weight": torch.ones(3)}).to_bytes()
    for kind, damaged in [(Request, data[:-1]), (Request, b""), (Reply, data)]:
        with pytest.raises(hg.DataError):
            kind.from_bytes(damaged)
    client, _ = lone_client(LOCAL)
    with pytest.raises(hg.DataError, match="not those of this client's model"):
        client.answer(Request.from_bytes(data), [2])


def test_the_order_of_replies_does_not_rank_the_clients_by_size():
    run = federation(clients=[separable(size) for size in (3, 0, 40, 7, 19, 1)], **LOCAL, cohort_size=6)
    request, cohort = run._simulation.server.invite()
    assert [int(reply.clients) for reply in run._simulation.clients.answer(request, cohort)] == cohort


def test_a_generator_in_the_sequence_of_clients_is_seeded_secretly_and_put_back():
    class OnDemand(list):
        def __getitem__(self, client):
            return torch.rand(1, 3, generator=self.generator)

    def first_update():
        clients = OnDemand(range(2))
        clients.generator = torch.Generator()
        settings = {"noise_multiplier": NOISELESS, "cohort_size": 2, "clip": 10, "rounds": 1}
        _, seen = updates_seen(clients, 3, **CENTRAL, **settings)
        return seen, clients.generator.get_state()

    (one, state), (other, _) = first_update(), first_update()
    assert (one - other).norm() > 1e-3
    assert torch.equal(state, torch.Generator().get_state())


def test_a_clients_weight_scales_its_update_after_the_l1_clip():
    settings = {"noise": "laplace", "noise_multiplier": 1e-4, "clip": 1, "weight_cap": 100, "rounds": 1}
    small, full = (updates_seen([torch.ones(size, 400)], **LOCAL, **settings)[1].sum() for size in (10, 100))
    assert (small / full).item() == pytest.approx(0.1, abs=0.02)


def test_a_change_of_the_trained_parameters_is_refused_and_costs_no_round():
    model = nn.Linear(4, 2)
    model.bias.requires_grad_(False)
    run = federation(model, **LOCAL)
    model.bias.requires_grad_(True)
    with pytest.raises(hg.SettingError, match="trainable parameters"):
        run.fit()
    assert run.steps_taken == 0


def test_silos_do_not_resume_with_another_way_of_joining_a_units_examples(tmp_path):
    def silos(**settings):
        return federation(**SILOS, units=[hg.Units(torch.arange(20) // 2, **settings)] * 6)

    silos(cap=1).save(tmp_path / "saved")
    with pytest.raises(hg.SettingError, match="combine and cap"):
        silos(combine="sum").load(tmp_path / "saved")
