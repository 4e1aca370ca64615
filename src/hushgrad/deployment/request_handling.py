"""What a site and a key holder do alike: answer the coordinator of one approved manifest, and nobody else."""

from collections.abc import Callable

from hushgrad.deployment import wire
from hushgrad.deployment.identity import Identity
from hushgrad.deployment.manifest import Manifest
from hushgrad.deployment.site_log import SiteLog
from hushgrad.deployment.wire import Code, Kind, Part, Refusal
from hushgrad.errors import SettingError
from hushgrad.federated.secure import MessageError, RoundAborted


def check_approved(manifest: Manifest, approve: str) -> None:
    """Refuse a manifest whose hash is not the one that was approved."""
    if approve != manifest.digest:
        raise SettingError(
            f"The manifest's hash is {manifest.digest}, but this site has approved {approve!r:.80}. Get the "
            "manifest that was approved, or read this one and approve it."
        )


def answer_message(
    request: bytes, manifest: Manifest, identity: Identity, log: SiteLog, answer_part: Callable[[Part], Part]
) -> bytes:
    """Return the signed reply to `request`, which may be any bytes. What `answer_part` raises becomes a fixed code."""

    def answer_or_refuse(part: Part) -> Part:
        try:
            return answer_part(part)
        except (Exception, SystemExit) as error:
            asked = f"{part.kind.name.lower()} (round {part.round + 1})"
            return Part(part.kind, part.round, code=log.refusal_code(asked, _as_refusal(error)))

    digest = bytes.fromhex(manifest.digest)
    nonce = bytes(wire.NONCE_SIZE)
    try:
        message = wire.unpack(request, manifest.largest_message)
        nonce = message.nonce
        _check_envelope(message, manifest, identity)
        parts = [answer_or_refuse(part) for part in message.parts]
    except Exception as error:
        parts = [Part(Kind.HELLO, code=log.refusal_code("a message", error))]
    return wire.pack(identity, digest, manifest.coordinator, nonce, parts)


def _check_envelope(message: wire.Message, manifest: Manifest, identity: Identity) -> None:
    if message.manifest.hex() != manifest.digest:
        raise Refusal(Code.OTHER_MANIFEST, f"It is for the manifest {message.manifest.hex()}.")
    if message.sender != manifest.coordinator:
        raise Refusal(Code.UNKNOWN_SENDER, f"It is from {message.sender.hex()}, which is not the coordinator.")
    if message.recipient != identity.key and any(part.kind != Kind.HELLO for part in message.parts):
        raise Refusal(Code.NOT_INVITED, "It is addressed to another site.")


def _as_refusal(error: BaseException) -> BaseException:
    """Give an error of secure aggregation a code of its own, since it depends on the messages alone."""
    if isinstance(error, MessageError):
        return Refusal(Code.MALFORMED, str(error))
    if isinstance(error, RoundAborted):
        return Refusal(Code.UNPROVEN, str(error))
    return error
