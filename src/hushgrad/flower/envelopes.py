"""Bytes as Flower messages."""

from flwr.app import ConfigRecord, Message, RecordDict

# Flower sends each record in an HTTP request of its own, so this bounds what the SuperLink must accept at once.
PIECE_BYTES = 4 << 20
MESSAGE_BYTES = 1 << 30


def enclose(data: bytes) -> RecordDict:
    starts = range(0, len(data) or 1, PIECE_BYTES)
    return RecordDict({str(n): ConfigRecord({"bytes": data[at : at + PIECE_BYTES]}) for n, at in enumerate(starts)})


def instruction(node: int, data: bytes, timeout: float) -> Message:
    return Message(enclose(data), node, "query", ttl=timeout)


def enclosed(message: Message) -> bytes | None:
    """None for an error, or for a message that `enclose` did not fill."""
    if message.has_error() or not message.content:
        return None
    records = message.content.config_records
    pieces = [records[str(n)].get("bytes") if str(n) in records else None for n in range(len(message.content))]
    whole = [piece for piece in pieces if isinstance(piece, bytes)]
    return b"".join(whole) if len(whole) == len(pieces) and sum(map(len, whole)) <= MESSAGE_BYTES else None
