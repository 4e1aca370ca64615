import copy
import itertools
import os
import pickle

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import stats
from secure_rounds import STAGES, Round, terms_for, vectors_for

from hushgrad.errors import DataError, SettingError
from hushgrad.federated.secure import RoundAborted, SumClient, SumServer, keys, masks, shamir, simulate_sum


def body(message):
    return np.frombuffer(message[40:-4], np.uint8)


def looks_uniform(data):
    return 1e-4 < stats.chisquare(np.bincount(data.view(np.uint8).ravel(), minlength=256)).pvalue < 1 - 1e-4


def patterns(clients, most):
    for count in range(most + 1):
        for who in itertools.combinations(range(clients), count):
            yield from (dict(zip(who, when, strict=True)) for when in itertools.product(STAGES, repeat=count))


def test_every_dropout_pattern_of_four_clients_gives_the_exact_sum_or_nothing():
    terms = terms_for(4, corrupt=0.25, dropout=0.25)
    for leaves in patterns(4, 4):
        round_ = Round(terms=terms, leaves=leaves)
        if len(leaves) <= 1:
            assert round_.ends_exactly()
            continue
        with pytest.raises(RoundAborted):
            round_.ends_exactly()
        if sum(stage != "reveal" for stage in leaves.values()) > 1:
            assert all(stage != "reveal" for stage, _ in round_.answered)


def test_every_pattern_of_two_dropouts_among_five_gives_the_exact_sum():
    terms = terms_for(5, dropout=0.4)
    assert all(Round(terms=terms, leaves=leaves).ends_exactly() for leaves in patterns(5, 2))


@pytest.mark.parametrize(("clients", "seed"), [(33, 0), (40, 1), (51, 2), (64, 3)])
def test_the_sum_is_exact_on_a_sparse_graph_with_the_most_dropouts(clients, seed):
    terms = terms_for(clients, corrupt=0.03, dropout=0.15)
    random = np.random.default_rng(seed)
    leaving = random.choice(clients, clients - terms.least_survivors, replace=False).tolist()
    assert terms.degree < clients / 2
    leaves = {index: STAGES[(seed + turn) % 4] for turn, index in enumerate(leaving)}
    assert Round(terms=terms, leaves=leaves).ends_exactly()


@pytest.mark.parametrize(("places", "reason"), [([0, 4], "separate groups"), ([0, 1, 2], "Only 0 neighbours")])
def test_no_share_is_asked_for_if_survivors_are_split_or_a_leaver_is_unrecoverable(places, reason):
    terms = terms_for(8, dropout=0.4)
    vars(terms)["_graph"] = 2, 1  # A bare ring, which real terms would not risk.
    round_ = Round("mask", terms)
    ring = round_.server._transcript.roster.graph._ring
    round_.leaves = dict.fromkeys(ring[places], "mask")
    with pytest.raises(RoundAborted, match=reason):
        round_.reach("reveal")
    round_.leaves = {ring[0]: "mask"}
    assert round_.ends_exactly()


def test_more_than_1024_full_scale_vectors_do_not_wrap():
    terms = terms_for(1030, length=2, bound=(2**31 - 1) // 1030, corrupt=0, dropout=0)
    result = simulate_sum(terms, [[terms.bound, -terms.bound]] * 1030)
    assert result.total.tolist() == [1030 * terms.bound, -1030 * terms.bound]


@pytest.mark.parametrize(
    ("bits", "over", "width"), [(8, 0, 1), (8, 1, 2), (16, 0, 2), (16, 1, 3), (24, 0, 3), (24, 1, 4)]
)
def test_the_extremes_of_each_width_are_exact_and_take_that_many_bytes(bits, over, width):
    terms = terms_for(2, length=70_001, bound=2 ** (bits - 2) - 1 + over)
    vectors = vectors_for(terms)
    vectors[:, 0] = terms.bound
    vectors[:, -1] = -terms.bound
    round_ = Round(terms=terms, vectors=vectors)
    assert round_.ends_exactly()
    assert len(round_.answered["mask", 0]) == width * terms.length + 44


@pytest.mark.parametrize(
    "vector",
    [
        [1001, 0],
        [0, -1001],
        [0.0, 1.0],
        [np.nan, 0],
        [True, False],
        [0],
        [[0, 0]],
        [[0], [0, 0]],
        [2**70, 0],
        np.array([2**64 - 1, 0], np.uint64),
        np.array([-(2**63), 0]),
    ],
)
def test_a_vector_that_is_not_bounded_integers_is_refused_and_may_be_replaced(vector):
    round_ = Round("mask", terms_for(2, length=2))
    with pytest.raises(DataError, match="The vector") as refusal:
        round_.clients[0].mask(round_.server.message_for(0), vector)
    assert "1001" not in str(refusal.value).replace(",", "")
    assert round_.ends_exactly()


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, ">i4", np.uint64])
def test_any_integer_type_is_summed_and_left_unchanged(dtype):
    vectors = np.array([[-128, 127], [-3, 127]]).clip(np.iinfo(dtype).min, None).astype(dtype)
    before = vectors.astype(int)
    assert np.array_equal(simulate_sum(terms_for(2, length=2, bound=2**29), vectors).total, before.sum(0))
    assert np.array_equal(vectors, before)


def test_a_simulation_refuses_what_does_not_fit_its_terms():
    terms = terms_for()
    with pytest.raises(DataError, match="4 vectors"):
        simulate_sum(terms, vectors_for(terms)[:4])
    with pytest.raises(SettingError, match="at most 4,000"):
        simulate_sum(terms_for(4001), [[0] * 6] * 4001)
    for leaves in ({5: "mask"}, {0: "masking"}):
        with pytest.raises(SettingError):
            simulate_sum(terms, vectors_for(terms), leaves=leaves)
    assert simulate_sum(terms, vectors_for(terms), leaves={1: "share"}).survivors == (0, 2, 3, 4)


def test_every_party_can_be_saved_and_restored_around_every_message():
    round_ = Round(leaves={2: "mask"})
    terms = round_.terms
    answer = round_.answer

    def answer_after_restart(index):
        round_.clients = [SumClient.from_bytes(terms, each.index, each.to_bytes()) for each in round_.clients]
        return answer(index)

    for stage in STAGES:
        if stage != "advertise":
            round_.server.advance()
        for index in set(round_.server.waiting) - ({2} if stage == "mask" else set()):
            round_.server = SumServer.from_bytes(terms, round_.server.to_bytes())
            round_.server.receive(index, answer_after_restart(index))
        round_.server = SumServer.from_bytes(terms, round_.server.to_bytes())
    assert round_.ends_exactly()


def test_a_client_cannot_be_copied():
    for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
        with pytest.raises(TypeError, match="to_bytes"):
            duplicate(SumClient(terms_for(), 0))


def test_keys_are_fresh_under_the_same_terms(monkeypatch):
    monkeypatch.setattr(shamir, "os", os)
    adverts = [body(SumClient(terms_for(), 0).advertise()).reshape(3, 32) for _ in range(2)]
    assert len(np.unique(np.concatenate(adverts), axis=0)) == 6


@pytest.mark.parametrize("bound", [1, 1000, 2**20, 2**28])
def test_a_masked_vector_looks_uniform(bound):
    terms = terms_for(3, length=70_000, bound=bound)
    round_ = Round("mask", terms, vectors=np.zeros((3, terms.length), int))
    masked = [body(round_.answer(index)) for index in range(3)]
    assert looks_uniform(masked[0])
    assert looks_uniform(masked[0] ^ masked[1])
    assert looks_uniform(np.diff(masked[0]))


def test_what_is_revealed_unmasks_neither_a_survivor_nor_a_late_client():
    terms = terms_for(length=10_000, bound=2**28)
    round_ = Round("mask", terms, leaves={4: "mask"}, vectors=np.zeros((5, terms.length), int))
    secrets = [client._secrets.copy() for client in round_.clients]
    round_.answer(4)
    assert round_.ends_exactly()
    for owner, secret in round_.server._secrets():
        assert np.array_equal(secret, secrets[owner][keys.PAIR_MASKS if owner == 4 else keys.OWN_MASK])
        words = body(round_.answered["mask", owner]).view("<u4").copy()
        removable = round_.server._remaining_masks(owner, secret)
        masks.apply_masks(words, [(key, not adds if owner == 4 else adds) for key, adds in removable])
        assert looks_uniform(words)


def test_a_client_reveals_one_share_of_each_neighbour_and_then_holds_no_secret():
    round_ = Round("reveal", leaves={4: "mask"})
    client = round_.clients[0]
    held = client._held[:, :2].copy()
    answer = round_.answer(0)
    assert [sum(share.tobytes() in answer for share in pair) for pair in held] == [1] * 4
    assert not any(share.tobytes() in client.to_bytes() for pair in held for share in pair)
    assert not client._secrets.any()


def test_a_mask_is_the_aes_ctr_stream_of_its_whole_key():
    key = bytes(range(32))
    words = np.zeros(100_003, "<u4")
    masks.apply_masks(words, [(key, True)])
    assert words.tobytes() == Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor().update(bytes(words.nbytes))


def test_secrets_that_differ_only_in_word_order_give_unrelated_masks():
    secret = shamir.draw(1)[0]
    for other in (secret.view("<u4")[::-1].copy().view(np.uint8), np.roll(secret, 4), np.roll(secret, 16)):
        difference = np.zeros(10_000, "<u4")
        masks.apply_masks(difference, [(keys.own_mask_key(secret, b""), True), (keys.own_mask_key(other, b""), False)])
        assert looks_uniform(difference)


@pytest.mark.parametrize("threshold", [1, 2, 5, 40])
def test_any_threshold_of_shares_gives_the_secrets(threshold):
    secrets = shamir.draw(3)
    holders = np.array([0, 9999, *range(500, 550)])
    secrets[0] = np.full(16, shamir.PRIME - 1, "<u2").view(np.uint8)
    shares = shamir.split(secrets, holders, threshold)
    chosen = np.array([np.random.default_rng(seed).permutation(52)[:threshold] for seed in range(3)])
    assert np.array_equal(shamir.combine(shares[chosen, np.arange(3)[:, None]], holders[chosen]), secrets)


def test_one_share_too_few_interpolates_to_a_uniform_value():
    holders = np.arange(4)
    shares = shamir.split(np.zeros((2000, 32), np.uint8), holders, 5)
    guesses = shamir.combine(shares.transpose(1, 0, 2), np.tile(holders, (2000, 1))).view("<u2")
    assert stats.kstest(guesses.ravel() / shamir.PRIME, "uniform").pvalue > 1e-4
    assert shamir.draw(10_000).view("<u2").max() == shamir.PRIME - 1
