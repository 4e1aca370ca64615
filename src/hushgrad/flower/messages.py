"""Bytes as Flower messages."""

from flwr.app import ConfigRecord, Message, RecordDict

# Flower sends each record in an HTTP request of its own, so this bounds what the SuperLink must accept at once.
CHUNK_BYTES = 4 << 20
MAX_MESSAGE_BYTES = 1 << 30


def pack_bytes(data: bytes) -> RecordDict:
    starts = range(0, len(data) or 1, CHUNK_BYTES)
    return RecordDict({str(n): ConfigRecord({"bytes": data[at : at + CHUNK_BYTES]}) for n, at in enumerate(starts)})


def request_message(node: int, data: bytes, timeout: float) -> Message:
    return Message(pack_bytes(data), node, "query", ttl=timeout)


def unpack_bytes(message: Message) -> bytes | None:
    """None for an error, or for a message that `pack_bytes` did not fill."""
    if message.has_error() or not message.content:
        return None
    records = message.content.config_records
    pieces = [records[str(n)].get("bytes") if str(n) in records else None for n in range(len(message.content))]
    whole = [piece for piece in pieces if isinstance(piece, bytes)]
    return b"".join(whole) if len(whole) == len(pieces) and sum(map(len, whole)) <= MAX_MESSAGE_BYTES else None
