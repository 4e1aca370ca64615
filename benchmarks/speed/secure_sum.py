"""The CPU time of one secure mean, every client and the server together, by masks and by encryption.

    python benchmarks/speed/secure_sum.py [--clients 100] [--parameters 100000] [--corrupt 0.1] [--dropout 0.1]
        [--homomorphic] [--flower]

Every arm rounds float32 updates to 22 bits (Flower's default), and is checked against the plain mean. Those that mask
do so modulo 2^32, and save and restore each client's state at every stage. Their dropouts leave after sharing their
secrets, which costs the server most. Flower's SecAgg+ workflow and client mod run in this process, with no network and
no telemetry.

No torch is needed, so Flower can have an environment of its own: install flwr there, and set PYTHONPATH=src.
"""

import argparse
import importlib
import logging
import os
import time
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

from hushgrad.federated.secure import SumClient, SumServer, SumTerms
from hushgrad.federated.secure.homomorphic import DecryptionKey, EncryptedSum, EncryptionKey

RANGE, BOUND = 8.0, 1 << 21


class Meter:
    """CPU seconds by party, the size of a hidden vector, and the bytes that the first client sends and receives."""

    def __init__(self):
        self.seconds = Counter()
        self.masked_bytes = 0
        self.client_bytes = 0

    @contextmanager
    def charge(self, party):
        started = time.process_time()
        yield
        self.seconds[party] += time.process_time() - started


def rounded(update):
    return np.rint(update.clip(-RANGE, RANGE) * (BOUND / RANGE)).astype(np.int32)


def mean_of(result):
    return result.total * (RANGE / BOUND / len(result.survivors))


def masked_mean(terms, update, leaving, meter):
    server, states = SumServer(terms), {}
    for stage in ("advertise", "share", "mask", "reveal"):
        if stage != "advertise":
            server.advance()
        for index in server.waiting:
            if stage == "mask" and index in leaving:
                continue
            arguments = [server.message_for(index)] if index in states else []
            with meter.charge("clients"):
                client = SumClient.from_bytes(terms, index, states[index]) if arguments else SumClient(terms, index)
                answer = getattr(client, stage)(*arguments, *([rounded(update(index))] if stage == "mask" else []))
                states[index] = client.to_bytes()
            if stage == "mask":
                meter.masked_bytes = len(answer)
            if index == 0:
                meter.client_bytes += len(answer) + sum(map(len, arguments))
            server.receive(index, answer)
    return mean_of(server.result())


def encrypted_mean(terms, update, leaving, meter):
    with meter.charge("key holder"):
        holder = DecryptionKey(terms)
    server = EncryptedSum(EncryptionKey(terms, holder.public_key))
    for index in range(terms.clients):
        if index not in leaving:
            with meter.charge("clients"):
                message = EncryptionKey(terms, holder.public_key).encrypt(index, rounded(update(index)))
            server.receive(index, message)
    meter.masked_bytes = len(message)
    meter.client_bytes = len(holder.public_key) + len(message)
    request = server.request()
    with meter.charge("key holder"):
        answer = holder.decrypt(request)
    return mean_of(server.result(answer))


def load_encryption():
    """The homomorphic arm. Importing is not timed."""
    importlib.import_module("tenseal")
    return encrypted_mean


def load_flower():
    """Flower's arm. Importing is not timed."""
    os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
    from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
    from flwr.client.mod import secaggplus_mod
    from flwr.common import Code, FitIns, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
    from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
    from flwr.compat.common.recorddict_compat import fitres_to_recorddict
    from flwr.server import LegacyContext
    from flwr.server.workflow import SecAggPlusWorkflow, constant
    from flwr.supercore.task_identity import TaskIdentity

    logging.getLogger("flwr").setLevel(logging.ERROR)
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1

    def flower_mean(terms, update, leaving, meter):
        first_node = 100
        nodes = range(first_node, first_node + terms.clients)
        contexts = {node: Context(1, node, {}, RecordDict(), {}) for node in (1, *nodes)}
        means = []

        def train(message, context):
            parameters = ndarrays_to_parameters([update(context.node_id - first_node)])
            return Message(fitres_to_recorddict(FitRes(Status(Code.OK, ""), parameters, 1, {}), True), reply_to=message)

        def send_and_receive(messages, timeout):
            replies = []
            for message in messages:
                node, config = message.metadata.dst_node_id, message.content[RECORD_KEY_CONFIGS]
                masking = config[Key.STAGE] == Stage.COLLECT_MASKED_VECTORS
                if masking and node - first_node in leaving:
                    continue
                # The mod consumes its message, which the first stage shares among all nodes.
                message.content = RecordDict({**message.content, RECORD_KEY_CONFIGS: ConfigRecord(dict(config))})
                with meter.charge("clients"):
                    replies.append(secaggplus_mod(message, contexts[node], train))
                if masking:
                    meter.masked_bytes = sum(map(len, replies[-1].content[RECORD_KEY_CONFIGS][Key.MASKED_PARAMETERS]))
            return replies

        def configure_fit(_round, parameters, _manager):
            return [(SimpleNamespace(node_id=node), FitIns(parameters, {})) for node in nodes]

        def aggregate_fit(_round, results, _failures):
            means.extend(parameters_to_ndarrays(results[0][1].parameters))
            return None, {}

        # A strategy that does no work of its own and sends no model, so that only the protocol is timed.
        strategy = SimpleNamespace(configure_fit=configure_fit, aggregate_fit=aggregate_fit)
        context = LegacyContext(contexts[1], strategy=strategy)
        context.state[constant.MAIN_CONFIGS_RECORD] = ConfigRecord({constant.Key.CURRENT_ROUND: 1})
        context.state[constant.MAIN_PARAMS_RECORD] = ArrayRecord()
        # Flower counts a client among its own neighbours.
        workflow = SecAggPlusWorkflow(
            terms.degree + 1, terms.threshold, max_weight=1, clipping_range=RANGE, quantization_range=2 * BOUND
        )
        workflow(SimpleNamespace(send_and_receive=send_and_receive), context)
        return means[0]

    return flower_mean


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clients", type=int, default=100)
    parser.add_argument("--parameters", type=int, default=100_000)
    parser.add_argument("--corrupt", type=float, default=0.1)
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--homomorphic", action="store_true", help="also sum under homomorphic encryption")
    parser.add_argument("--flower", action="store_true", help="also run Flower, which takes far longer")
    options = parser.parse_args()

    rates = {"corrupt": options.corrupt, "dropout": options.dropout}
    terms = SumTerms(round_id="benchmark", clients=options.clients, length=options.parameters, bound=BOUND, **rates)
    pool = np.random.default_rng(0).standard_normal(terms.length + terms.clients, np.float32)
    leaving = range(terms.least_survivors, terms.clients)

    def update(index):
        return pool[index : index + terms.length]

    expected = sum(update(index).astype(float) for index in range(terms.least_survivors)) / terms.least_survivors
    print(terms)
    arms = {"masks": masked_mean}
    if options.homomorphic:
        arms["homomorphic"] = load_encryption()
    if options.flower:
        arms["flower"] = load_flower()
    totals = {}
    for name, mean in arms.items():
        meter = Meter()
        with meter.charge("all"):
            found = mean(terms, update, leaving, meter)
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)
        total, clients, holder = (meter.seconds[party] for party in ("all", "clients", "key holder"))
        totals[name] = total
        traffic = f", {meter.client_bytes:,} to and from a client in all" if meter.client_bytes else ""
        print(
            f"{name:12}{total:7.2f} CPU s (clients {clients:.2f}, server {total - clients - holder:.2f}, key holder "
            f"{holder:.2f}), hidden vector {meter.masked_bytes:,} bytes{traffic}"
        )
    if options.flower:
        print(f"Flower takes {totals['flower'] / totals['masks']:.0f} times as long as masks.")


if __name__ == "__main__":
    main()
