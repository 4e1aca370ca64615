"""The key holder of a deployment with homomorphic aggregation: a party without data that decrypts one sum a round.

The manifest pins the key with which it signs. It makes a fresh encryption key for each round and keeps the secret half
in memory alone, so no copy of its folder opens anything. Its disk holds only the count of rounds that are spent.
"""

import threading
from collections.abc import Callable
from pathlib import Path

from hushgrad.accounting import limits
from hushgrad.accounting.storage import StoredFile
from hushgrad.aliases import FilePath
from hushgrad.deployment.agreement import Agreement
from hushgrad.deployment.identity import Identity
from hushgrad.deployment.manifest import Manifest
from hushgrad.deployment.request_handling import answer_message, check_approved
from hushgrad.deployment.secagg_homomorphic import requested_bounds, signed_key
from hushgrad.deployment.site_log import SiteLog
from hushgrad.deployment.wire import AnswerTimes, Code, Kind, Part, Refusal
from hushgrad.errors import SettingError
from hushgrad.federated.secure.homomorphic import DecryptionKey


class KeyHolder:
    """The party that decrypts each round's total for the coordinator of one approved manifest, and nothing else.

    It must be run by somebody who will not collude with the coordinator. It sees what the coordinator sees: each
    round's sum, and which sites are in it. Making one runs the manifest's task file.

    Args:
        manifest: The federation's manifest, with `secure_sum = "homomorphic"`.
        folder: The key holder's own folder. It holds the key by which the manifest knows it, its log, and its count
            of rounds.
        approve: The hash of the manifest, as the key holder's people have read it.
        report: A function that is given each line of the log.

    Attributes:
        name: What the manifest calls the key holder.
        finished: Whether the coordinator has said that the run is over.

    Raises:
        SettingError: If the manifest is not the approved one, lists other code, or does not name this folder's key as
            its key holder's; or if TenSEAL is not installed.
        DataError: If the folder holds no key, or its count of rounds is damaged.
    """

    def __init__(
        self, manifest: Manifest, folder: FilePath, *, approve: str, report: Callable[[str], None] | None = None
    ) -> None:
        check_approved(manifest, approve)
        folder = Path(folder).absolute()
        self._identity = Identity(folder)
        if manifest.key_holder is None or manifest.key_holder.key != self._identity.key:
            raise SettingError(f"The manifest lists no key holder with this folder's key, {self._identity.key.hex()}.")
        self.manifest = manifest
        self.name = manifest.key_holder.name
        self.finished = False
        self._agreement = Agreement(manifest)
        self._log = SiteLog(folder, report)
        record = folder / f"decrypted-{manifest.digest[:32]}.json"
        self._record = StoredFile(record, kind="key holder record", version=1, decode=_rounds_spent)
        self._record.read()
        self._lock = threading.Lock()
        # At most one key, by its round.
        self._keys: dict[int, DecryptionKey] = {}

    @property
    def rounds_spent(self) -> int:
        """The first round whose total can still be decrypted."""
        return self._record.read() or 0

    def answer(self, request: bytes) -> bytes:
        """Answer one message from the coordinator. Calls from several threads take turns.

        Args:
            request: The bytes that the transport delivered, which may be anything.

        Returns:
            The signed reply. This never raises: a refusal is a fixed code, and its reason goes to the log.
        """
        with self._lock:
            return answer_message(request, self.manifest, self._identity, self._log, self._answer_part)

    def _answer_part(self, part: Part) -> Part:
        match part.kind:
            case Kind.HELLO:
                return Part(Kind.HELLO, self.rounds_spent, AnswerTimes().to_bytes())
            case Kind.ROUND_KEY:
                return Part(part.kind, part.round, self._round_key(part.round, part.body))
            case Kind.DECRYPT:
                return Part(part.kind, part.round, self._decrypt(part.round, part.body))
            case Kind.GOODBYE:
                self._log.write("The coordinator has finished.")
                self._keys.clear()
                self.finished = True
                return Part(part.kind, part.round)
        raise Refusal(Code.NOT_INVITED, "A key holder answers no request of that kind.")

    def _round_key(self, index: int, request: bytes) -> bytes:
        self._check_unspent(index)
        bounds = requested_bounds(self._agreement, index, request)
        if index not in self._keys or self._keys[index].terms != bounds:
            self._keys = {index: DecryptionKey(bounds)}
        return signed_key(self._keys[index], self._identity)

    def _decrypt(self, index: int, request: bytes) -> bytes:
        """The round is stored as spent before anything is decrypted, and a request that is refused spends it too."""
        with self._record.locked():
            self._check_unspent(index)
            if index not in self._keys:
                raise Refusal(Code.OUT_OF_ORDER, "The key holder has no key for that round. It may have restarted.")
            self._record.write({"rounds_spent": index + 1}, mode=0o600)
        answer = self._keys.pop(index).decrypt(request)
        self._log.write(f"Decrypted the sum of round {index + 1} of {self._agreement.terms.rounds}.")
        return answer

    def _check_unspent(self, index: int) -> None:
        if index >= self._agreement.terms.rounds:
            raise Refusal(Code.NOT_INVITED, "The manifest has no such round.")
        if index < self.rounds_spent:
            raise Refusal(Code.SPENT, "The sum of that round was asked for already, or that of a later one was.")


def _rounds_spent(rounds_spent: int) -> int:
    return limits.steps(rounds_spent, name="rounds_spent")
