"""One contract for every aggregator."""

import math
import statistics

import pytest
import safetensors.torch
import torch
from measuring import peak_bytes
from torch.utils.flop_counter import FlopCounterMode

from hushgrad.errors import DataError, SettingError
from hushgrad.federated.aggregators import AGGREGATORS, as_aggregator, base

ROBUST = [name for name in AGGREGATORS if name != "mean"]
every = pytest.mark.parametrize("name", AGGREGATORS)


def aggregate(name, updates, **given):
    count = len(updates)
    return as_aggregator(name)(updates, **{"noise_stds": torch.ones(count), "clients": range(count)} | given)


def by_hand(name, rows, weights, divisor, outliers):
    """From the definitions, in Python's own numbers. The noise-aware rule should act as if told the `outliers`."""
    count = len(rows)
    faulty = max(1, count // 5)
    kept = set(range(count))
    columns = [sorted(column) for column in zip(*rows, strict=True)]
    if name == "median":
        return [statistics.median(column) for column in columns], kept
    if name == "trimmed-mean":
        return [statistics.mean(column[faulty:-faulty]) for column in columns], kept
    if name == "noise-aware":
        kept -= outliers
    elif name != "mean":
        scores = [sum(sorted(math.dist(row, other) ** 2 for other in rows)[1 : count - faulty - 1]) for row in rows]
        kept = set(sorted(kept, key=scores.__getitem__)[: 1 if name == "krum" else count - faulty])
    divisor = divisor if name == "mean" else sum(weights[i] for i in kept)
    return [sum(weights[i] * rows[i][j] for i in kept) / divisor for j in range(len(columns))], kept


@every
@pytest.mark.parametrize("count", [5, 6, 11, 20])
def test_it_agrees_with_its_definition(name, count, monkeypatch):
    monkeypatch.setattr(base, "_BLOCK_VALUES", 1)
    updates = torch.randn(count, 600)
    weights = torch.rand(count) + 0.5
    updates[2] += 5
    value, kept = aggregate(name, updates, weights=weights, divisor=7)
    expected, chosen = by_hand(name, updates.tolist(), weights.tolist(), 7, {2})
    torch.testing.assert_close(value, torch.tensor(expected))
    assert set(kept.nonzero().flatten().tolist()) == chosen


@every
def test_the_order_of_arrival_does_not_matter(name):
    ordered = as_aggregator(name)
    shuffled = as_aggregator(name)
    for _ in range(8):
        noise_stds = torch.rand(9) + 0.5
        weights = torch.rand(9)
        order = torch.randperm(9)
        updates = torch.randn(9, 300) * noise_stds[:, None]
        updates[:2] += 0.6
        value, kept = ordered(updates, noise_stds=noise_stds, weights=weights, clients=range(9))
        other = shuffled(updates[order], noise_stds=noise_stds[order], weights=weights[order], clients=order)
        torch.testing.assert_close(other.value, value)
        assert torch.equal(other.kept, kept[order])


@every
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_an_update_that_is_not_finite_counts_as_absent(name, poison):
    updates = torch.randn(9, 50)
    weights = torch.rand(9)
    updates[0, 7] = updates[1] = poison
    before = updates.clone()
    value, kept = aggregate(name, updates, weights=weights, divisor=9)
    without = aggregate(name, updates[2:], weights=weights[2:], divisor=9)
    torch.testing.assert_close(value, without.value)
    assert kept.tolist() == [False, False, *without.kept.tolist()]
    torch.testing.assert_close(updates, before, equal_nan=True)


@every
@pytest.mark.parametrize("finite", [0, 1, 2])
def test_it_goes_on_with_whatever_is_finite(name, finite):
    updates = torch.ones(6, 4)
    updates[finite:] = math.nan
    value, kept = aggregate(name, updates, noise_stds=None, divisor=finite or 1)
    assert value.tolist() == [min(finite, 1)] * 4
    assert not kept[finite:].any()


@pytest.mark.parametrize("name", ROBUST)
@pytest.mark.parametrize("size", [1e3, 3e38])
def test_a_minority_cannot_drag_it_away(name, size):
    updates = torch.randn(10, 200)
    updates[0] = size
    updates[1] = -size * torch.rand(200)
    assert aggregate(name, updates).value.abs().max() < 5


@pytest.mark.parametrize("name", ROBUST)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_equal_updates_without_noise_are_returned(name, dtype):
    update = torch.randn(1000).to(dtype)
    rule = as_aggregator(name)
    for _ in range(3):
        value, _ = rule(update.repeat(7, 1), clients=range(7))
        assert value.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
        torch.testing.assert_close(value, update.to(value))


@pytest.mark.parametrize("name", ROBUST)
def test_too_few_clients_are_refused_beforehand_and_move_nothing_in_a_round(name):
    rule = as_aggregator(name)
    least = 5 if "krum" in name else 3
    rule.check(least)
    with pytest.raises(SettingError, match=f"at least {least} clients.*outvote.*has {least - 1}"):
        rule.check(least - 1)
    for count in (0, least - 1):
        value, kept = rule(torch.ones(count, 3))
        assert (value.tolist(), kept.tolist()) == ([0] * 3, [False] * count)


@pytest.mark.parametrize("name", ["krum", "multi-krum", "noise-aware"])
def test_too_many_clients_to_compare_are_refused(name):
    with pytest.raises(SettingError, match="at most 4,096"):
        aggregate(name, torch.zeros(4097, 1))


@every
def test_only_the_mean_is_a_sum(name):
    updates = torch.randn(12, 40)
    whole, *halves = (aggregate(name, part, divisor=12).value for part in (updates, updates[:6], updates[6:]))
    assert torch.allclose(whole, sum(halves), atol=1e-6) == as_aggregator(name).is_sum == (name == "mean")


@every
def test_it_makes_no_copy_of_the_updates_and_at_most_a_product_for_each_pair(name):
    rule = as_aggregator(name)
    updates = torch.randn(32, 100_000)

    def work():
        rule(updates, noise_stds=torch.ones(32), clients=range(32))

    work()
    assert peak_bytes(work) < updates.nbytes / 2
    with FlopCounterMode(display=False) as counter:
        work()
    assert counter.get_total_flops() <= 2 * updates.numel() * (1 if rule.max_clients is None else 4 * 32)


@every
def test_a_saved_state_carries_on_alike(name):
    first = as_aggregator(name)
    second = as_aggregator(name)

    def play(rule, updates):
        return rule(updates, noise_stds=torch.ones(8), clients=range(8))

    rounds = torch.randn(30, 8, 400)
    rounds[:, 0] += 0.3
    for updates in rounds[:25]:
        play(first, updates)
    state = first.state_dict()
    expected = [play(first, updates) for updates in rounds[25:]]
    second.load_state_dict(safetensors.torch.load(safetensors.torch.save(state)))
    torch.testing.assert_close([play(second, updates) for updates in rounds[25:]], expected, rtol=0, atol=0)
    with pytest.raises(DataError, match="saved state"):
        second.load_state_dict({"clients": torch.zeros(1)})


@every
@pytest.mark.parametrize(
    "given",
    [
        {"weights": torch.ones(4)},
        {"weights": -torch.ones(5)},
        {"noise_stds": torch.full((5,), math.nan)},
        {"clients": [0, 1, 2, 3, 3]},
        {"divisor": 0},
    ],
)
def test_bad_arguments_are_refused_by_name(name, given):
    with pytest.raises((DataError, SettingError), match=f"^{next(iter(given))} must"):
        aggregate(name, torch.ones(5, 2), **given)


def test_a_name_may_give_the_byzantine_fraction():
    assert aggregate("multi-krum:0.35", torch.randn(20, 5)).kept.sum() == 13
    assert aggregate("trimmed-mean:0.4", torch.tensor([[0.0], [1], [2], [10], [20]])).value.item() == 2


@pytest.mark.parametrize("name", ["bulyan", None, "median:0.2", "krum:many", "krum:0.5", "krum:nan"])
def test_a_bad_name_is_refused(name):
    with pytest.raises(SettingError, match=r"aggregator|faulty"):
        as_aggregator(name)
