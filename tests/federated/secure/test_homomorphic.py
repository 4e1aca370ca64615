"""One sum under homomorphic encryption, and runs that use it in place of masks."""

import numpy as np
import pytest
import tenseal
import torch
from federations import CENTRAL, LOCAL, SILOS, federation
from runs import separable
from secure_rounds import play_the_masks

import hushgrad as hg
from hushgrad.federated.secure import MessageError, RoundAborted, SumBounds, SumTerms, homomorphic, simulate_sum
from hushgrad.federated.secure.homomorphic import BLOCK_LENGTH, DecryptionKey, EncryptedSum, EncryptionKey
from hushgrad.federated.secure.terms import MAX_CLIENTS, MAX_SUM
from hushgrad.federated.secure.wire import MessageKind, wrap

FIELDS = {"round_id": "test", "clients": 5, "length": BLOCK_LENGTH + 3, "bound": MAX_SUM // 5}
TERMS = SumBounds(**FIELDS)
VECTORS = np.random.default_rng(0).integers(-TERMS.bound, TERMS.bound, (5, TERMS.length))
VECTORS[:, :2] = TERMS.bound, -TERMS.bound
SHARED = {"protect": "client", "trust": "distributed"}
POOLED = {"protect": "record", "trust": "distributed"}


def parties(senders=(), terms=TERMS):
    holder = DecryptionKey(terms)
    key = EncryptionKey(terms, holder.public_key)
    server = EncryptedSum(key)
    for client in senders:
        server.receive(client, key.encrypt(client, VECTORS[client]))
    return holder, key, server


@pytest.mark.parametrize("leaves", [{}, {2: "mask"}])
def test_the_total_is_the_masked_sum_bit_for_bit(leaves):
    holder, _, server = parties(client for client in range(5) if client not in leaves)
    found = server.result(holder.decrypt(server.request()))
    masked = simulate_sum(SumTerms(**FIELDS), VECTORS, leaves=leaves)
    assert found.survivors == masked.survivors
    assert found.total.tobytes() == masked.total.tobytes()


def test_the_largest_sum_is_exact_even_if_every_client_has_the_same_error():
    terms = SumBounds(round_id="test", clients=MAX_CLIENTS, length=2, bound=MAX_SUM // MAX_CLIENTS)
    holder, key, server = parties(terms=terms)
    body = key.encrypt(0, [terms.bound, -terms.bound])[40:-4]
    for client in range(MAX_CLIENTS):
        server.receive(client, wrap(MessageKind.ENCRYPTED_VECTOR, client, key.binding, body))
    total = server.result(holder.decrypt(server.request())).total
    assert total.tolist() == [MAX_CLIENTS * terms.bound, -MAX_CLIENTS * terms.bound]


def with_blocks(key, block):
    return wrap(MessageKind.ENCRYPTED_VECTOR, 4, key.binding, block, block)


def packed(data):
    return (len(data).to_bytes(4, "little") + data).ljust(homomorphic._BLOCK_BYTES, b"\0")


def reframed(key, sizes, after=b""):
    """A sound ciphertext, in a protocol buffer that lists other `sizes` than [4096], or goes on `after` it."""
    sound = tenseal.bfv_vector(key.context, [1] * BLOCK_LENGTH).serialize()
    return with_blocks(key, packed(bytes([0x0A, len(sizes)]) + sizes + sound[4:] + after))


MALFORMED = {
    "sizes 1 and 4095": lambda key: reframed(key, b"\x01\xff\x1f"),
    "sizes 4100 and 2^32 - 4": lambda key: reframed(key, b"\x84\x20\xfc\xff\xff\xff\x0f"),
    "a further size at the end": lambda key: reframed(key, b"\x80\x20", after=b"\x08\x00"),
    "cut short": lambda key: key.encrypt(4, VECTORS[4])[:-1],
    "another client's": lambda key: key.encrypt(3, VECTORS[3]),
    "for another key": lambda key: parties()[1].encrypt(4, VECTORS[4]),
    "random bytes": lambda key: with_blocks(key, packed(np.random.default_rng(0).bytes(60_000))),
    "empty": lambda key: with_blocks(key, packed(b"")),
    "a short block": lambda key: with_blocks(key, packed(tenseal.bfv_vector(key.context, [1]).serialize())),
    "other parameters": lambda key: with_blocks(
        key,
        packed(
            tenseal.bfv_vector(tenseal.context(tenseal.SCHEME_TYPE.BFV, 4096, 65537, [50, 50]), [1] * 4096).serialize()
        ),
    ),
}


@pytest.mark.parametrize("kind", MALFORMED)
def test_a_malformed_ciphertext_is_a_dropout_whenever_it_comes(kind):
    holder, key, server = parties()
    message = MALFORMED[kind](key)
    for client in range(4):
        with pytest.raises(MessageError):
            server.receive(4, message)
        server.receive(client, key.encrypt(client, VECTORS[client]))
    found = server.result(holder.decrypt(server.request()))
    assert found.survivors == (0, 1, 2, 3)
    assert np.array_equal(found.total, VECTORS[:4].sum(0))


def test_a_well_formed_ciphertext_of_nonsense_loses_the_sum_and_gives_no_wrong_one():
    holder, key, server = parties(range(4))
    server.receive(4, with_blocks(key, packed(tenseal.bfv_vector(parties()[1].context, [1] * 4096).serialize())))
    with pytest.raises(RoundAborted, match="out of range"):
        server.result(holder.decrypt(server.request()))


def test_a_vector_counts_once_and_not_after_the_sum_is_closed():
    _, key, server = parties(range(4))
    with pytest.raises(MessageError, match="duplicate"):
        server.receive(0, key.encrypt(0, VECTORS[0]))
    server.request()
    with pytest.raises(MessageError, match="closed"):
        server.receive(4, key.encrypt(4, VECTORS[4]))


def test_a_key_decrypts_one_total_of_enough_clients():
    holder, key, server = parties(range(3))
    with pytest.raises(RoundAborted, match="at least 4"):
        server.request()
    server.receive(3, key.encrypt(3, VECTORS[3]))
    request = server.request()
    too_few = wrap(MessageKind.ENCRYPTED_TOTAL, 0xFFFF, key.binding, bytes([1, 1, 1, 0, 0]), request[45:-4])
    with pytest.raises(RoundAborted, match="at least 4"):
        holder.decrypt(too_few)
    holder.decrypt(request)
    with pytest.raises(MessageError, match="decrypted a total already"):
        holder.decrypt(request)


def test_the_public_key_cannot_decrypt_and_no_two_messages_are_alike():
    _, key, _ = parties()
    assert not key.context.has_secret_key()
    assert key.encrypt(0, VECTORS[0]) != key.encrypt(0, VECTORS[0])
    assert len(key.encrypt(0, VECTORS[0])) == homomorphic.encrypted_bytes(TERMS.length)


def test_a_key_that_is_damaged_or_has_other_parameters_is_refused():
    other = tenseal.context(tenseal.SCHEME_TYPE.BFV, 4096, 65537, [50, 50])
    for public_key in (b"", DecryptionKey(TERMS).public_key[:-9], other.serialize(save_relin_keys=False)):
        with pytest.raises(MessageError):
            EncryptionKey(TERMS, public_key)


@pytest.mark.filterwarnings("ignore:Round . released nothing")
@pytest.mark.parametrize("level", [CENTRAL, LOCAL, SILOS, SHARED, POOLED])
def test_a_run_has_the_same_weights_by_adding_by_masks_and_by_encryption(level, monkeypatch):
    clients = [separable(20) for _ in range(6)]
    settings = {"faults": hg.Faults(dropout=0.2), "tolerance": hg.Tolerance(dropout=0.2), "insecure_seed": 1}

    def weights(secure_sum):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 2)
        run = federation(model, clients, **level, **settings, rounds=5, secure_sum=secure_sum)
        return [(step.internal["answered"], model.weight.tolist()) for step in run]

    added = weights(True)
    assert len({answered for answered, _ in added}) > 1
    assert weights("homomorphic") == added
    played = play_the_masks(monkeypatch)
    assert weights(True) == added
    assert len(played) == 5


@pytest.mark.parametrize("level", [CENTRAL, SILOS, POOLED])
def test_the_guarantee_names_who_must_not_collude_and_costs_the_same(level):
    masked, encrypted = (federation(**level, secure_sum=how).guarantee for how in (True, "homomorphic"))
    encrypted = hg.Guarantee.from_dict(encrypted.to_dict())
    assert encrypted.epsilon == masked.epsilon
    assert "the server and the key holder do not collude" in encrypted.trust
    assert "key holder" not in str(masked)
    assert ("must not collude" in " ".join(str(encrypted).split())) == (level is POOLED)


def test_without_tenseal_the_run_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setattr(homomorphic, "find_spec", lambda _: None)
    with pytest.raises(hg.SettingError, match=r"pip install '\.\[homomorphic\]'"):
        federation(**POOLED, secure_sum="homomorphic")
