"""Bytes as Flower messages."""

from flwr.app import ConfigRecord, Error, Message, RecordDict

# Flower sends each record in an HTTP request of its own, so this bounds what the SuperLink must accept at once.
CHUNK_BYTES = 4 << 20
MAX_MESSAGE_BYTES = 1 << 30
# Flower's code for an error of no particular kind.
_UNKNOWN_ERROR = 0


def pack_bytes(data: bytes) -> RecordDict:
    """Return the content of a message that carries `data`, in numbered chunks. Empty data is one empty chunk."""
    starts = range(0, max(len(data), 1), CHUNK_BYTES)
    chunks = (data[start : start + CHUNK_BYTES] for start in starts)
    return RecordDict({str(number): ConfigRecord({"bytes": chunk}) for number, chunk in enumerate(chunks)})


def unpack_bytes(message: Message) -> bytes | None:
    """Return the bytes that `message` carries, or None if it is an error, too large, or not from `pack_bytes`."""
    if message.has_error() or not message.content:
        return None
    records = message.content.config_records
    chunks = []
    for name in map(str, range(len(message.content))):
        chunk = records[name].get("bytes") if name in records else None
        if not isinstance(chunk, bytes):
            return None
        chunks.append(chunk)
    return b"".join(chunks) if sum(map(len, chunks)) <= MAX_MESSAGE_BYTES else None


def request_message(node: int, data: bytes, timeout: float) -> Message:
    """Return a query that carries `data` to `node`, and expires after `timeout` seconds."""
    return Message(pack_bytes(data), node, "query", ttl=timeout)


def error_reply(request: Message) -> Message:
    """Return the one reply that a site sends for any failure, so that the coordinator learns nothing of its cause."""
    return Message(Error(_UNKNOWN_ERROR, "The site gave no answer."), reply_to=request)
