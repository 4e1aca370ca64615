"""Sites and a coordinator in one process, joined by a transport that a test can tamper with."""

import secrets

import numpy as np
import pytest

from hushgrad.deployment import Coordinator, Manifest, Policy, Site, public_key, wire
from hushgrad.deployment.identity import Identity
from hushgrad.federated.messages import Request

FEATURES, SIZE = 4, 120
OPEN_HANDED = Policy(epsilon=1e3, delta=1e-3, trusts=("local", "distributed", "central"))


class Killed(BaseException):
    """Nothing catches it, as nothing catches a process's death."""


def rows(seed, count):
    inputs = np.random.default_rng(seed).normal(size=(count, FEATURES)).astype(np.float32)
    return inputs, (inputs[:, 0] > inputs[:, 1]).astype(np.int64)


class Consortium:
    """It is also the transport. `before(requests)` and `after(requests, replies)` see each exchange."""

    def __init__(self, home, count=4, *, evaluation=None, task=None, unit=None, calibrates=False, **training):
        self.home, self.count, self.exchanges = home, count, []
        training = {"protect": "record", "trust": "local", "epsilon": 8, "rounds": 3, **training}
        sized = {"size": SIZE} if training["protect"] == "record" else {}
        self.draft = {
            "name": "pilot",
            "task": task or {"kind": "arrays", "shape": [FEATURES], "classes": 2},
            "training": training,
            "coordinator": public_key(home / "coordinator"),
            "sites": [{"name": f"site {n}", "key": public_key(self.folder(n)), **sized} for n in range(count)],
            **({"evaluation": evaluation} if evaluation else {}),
            **({"unit": unit} if unit else {}),
        }
        with pytest.MonkeyPatch.context() as patch:
            if not calibrates:
                # A manifest for arrays then lists no queries, which take most of the time of so small a run.
                patch.setattr("hushgrad.deployment.task.with_array_calibration", lambda task: task)
            self.manifest = Manifest.create(self.draft, home)
        for number in range(count):
            (x, y), (x_test, y_test) = rows(number, SIZE), rows(100 + number, SIZE)
            np.savez(self.data(number), x_train=x, y_train=y, x_test=x_test, y_test=y_test)
        self.sites = {}
        self.before, self.after = lambda requests: None, lambda requests, replies: None

    def folder(self, number):
        return self.home / f"site-{number}"

    def data(self, number):
        return self.home / f"data-{number}.npz"

    def arguments(self, number, **changes):
        places = {"manifest": self.manifest, "folder": self.folder(number), "data": self.data(number)}
        return {**places, "approve": self.manifest.digest, "policy": OPEN_HANDED, **changes}

    def start(self, *numbers, **changes):
        for number in numbers or range(self.count):
            self.sites[number] = Site(**self.arguments(number, **changes))
        return self

    def coordinator(self, out="run", **options):
        options = {"wait": 0, "force": True, "progress": False, **options}
        return Coordinator(self.manifest, self, self.home / out, folder=self.home / "coordinator", **options)

    def run(self, out="run", **options):
        return self.coordinator(out, **options).run()

    def nodes(self):
        return list(self.sites)

    def exchange(self, requests, timeout):
        self.before(requests)
        replies = {node: self.sites[node].answer(data) for node, data in requests.items() if node in self.sites}
        self.exchanges.append((requests, replies))
        self.after(requests, replies)
        return replies

    def parts(self, data):
        return wire.unpack(data, self.manifest.largest_message).parts

    def asks(self, requests, node, kind, index):
        return node in requests and any((p.kind, p.round) == (kind, index) for p in self.parts(requests[node]))

    def signed(self, number, *parts, sender="coordinator", digest=None):
        digest, key = bytes.fromhex(digest or self.manifest.digest), self.manifest.sites[number].key
        return wire.pack(Identity(self.home / sender), digest, key, secrets.token_bytes(wire.NONCE_SIZE), parts)

    def ask(self, number, part, **envelope):
        """What a site answers to a coordinator that says whatever it likes."""
        (answer,) = self.parts(self.sites[number].answer(self.signed(number, part, **envelope)))
        return answer

    def weights(self, index):
        site = next(iter(self.sites.values()))
        return Request(index, {name: 0 * p.detach() for name, p in site._agreement.parameters.items()}).to_bytes()

    def spent(self):
        return [self.sites[number].account.rounds_spent for number in sorted(self.sites)]
