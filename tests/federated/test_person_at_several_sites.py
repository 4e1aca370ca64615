"""Under distributed trust, a person's sites all move one sum, whose noise must cover them together."""

import pytest
import torch
from dp_accounting.pld import privacy_loss_distribution as reference
from federations import federation, projection, sgd
from scipy import stats

import hushgrad as hg

ROUNDS = 10


def run_with(sites_per_person, protect, width=4):
    model, loss = projection(width)
    own = {"local": hg.LocalTraining(steps=1, batch_size=20)} if protect == "record" else {"client_optimizer": sgd(1)}
    settings = {"epsilon": 2, "delta": 1e-6, "rounds": ROUNDS, "clip": 1.0, "server_optimizer": sgd(0), **own}
    clients = [torch.zeros(100, width)] * 3
    level = {"protect": protect, "trust": "distributed", "sites_per_person": sites_per_person}
    return model, federation(model, clients, loss, **level, **settings)


@pytest.mark.parametrize(("protect", "rate"), [("record", 0.2), ("client", 1.0)])
def test_epsilon_bounds_the_exact_cost_of_two_sites_in_one_sum(protect, rate, tmp_path):
    guarantee = run_with(2, protect)[1].guarantee
    noise = guarantee.federation.shared_noise.noise_multiplier
    mixture = reference.from_mixture_gaussian_mechanism(
        noise, [0, 1, 2], stats.binom.pmf(range(3), 2, rate), value_discretization_interval=2e-3
    )
    exact = mixture.self_compose(ROUNDS).get_epsilon_for_delta(1e-6)
    assert 0.85 * 2 < exact <= guarantee.epsilon + 1e-3
    assert 1.98 < guarantee.epsilon <= 2
    assert hg.Guarantee.from_dict(guarantee.to_dict()).epsilon == guarantee.epsilon

    ledger = hg.Ledger(tmp_path / "ledger.json", epsilon=8, delta=1e-6)
    ledger.charge(guarantee)
    assert ledger.spent >= exact - 1e-3


def test_the_sum_carries_the_noise_for_all_of_a_persons_sites():
    def noise_seen(sites_per_person):
        model, run = run_with(sites_per_person, "client", width=512)
        return torch.stack([model.weight.grad[0].clone() for _ in run]).std()

    assert noise_seen(2) / noise_seen(1) == pytest.approx(2, rel=0.06)
