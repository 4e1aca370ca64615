"""Bytes as Flower messages.

Flower fetches, confirms and sends a message's content in separate requests, so an exchange takes five round trips.
Between Hushgrad's own SuperLink and SuperNode, a small message travels *inline* instead, in the `group_id` of its
header, and an exchange takes one.
"""

import base64

from flwr.app import ConfigRecord, Error, Message, RecordDict

# Flower sends each record in an HTTP request of its own, so this bounds what the SuperLink must accept at once.
CHUNK_BYTES = 4 << 20
MAX_MESSAGE_BYTES = 1 << 30
MAX_INLINE_BYTES = 1 << 20
INLINE_HEADER = "hushgrad-inline"
"""The HTTP header by which a SuperNode says that it takes inline messages."""
_INLINE_PREFIX = "inline:"
# Flower's code for an error of no particular kind.
_UNKNOWN_ERROR = 0


def pack_bytes(data: bytes) -> RecordDict:
    """Return the content of a message that carries `data`, in numbered chunks. Empty data is one empty chunk."""
    starts = range(0, max(len(data), 1), CHUNK_BYTES)
    chunks = (data[start : start + CHUNK_BYTES] for start in starts)
    return RecordDict({str(number): ConfigRecord({"bytes": chunk}) for number, chunk in enumerate(chunks)})


def is_inline(message: Message) -> bool:
    """Return whether the header of `message` is all of it."""
    return not message.has_error() and message.metadata.group_id.startswith(_INLINE_PREFIX)


def _inline_text(data: bytes) -> str:
    return _INLINE_PREFIX + base64.b64encode(data).decode()


def unpack_bytes(message: Message) -> bytes | None:
    """Return the bytes that `message` carries, or None if it is an error, too large, or not from `pack_bytes`."""
    if is_inline(message):
        return base64.b64decode(message.metadata.group_id.removeprefix(_INLINE_PREFIX))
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


def request_message(node: int, data: bytes, timeout: float, *, inline: bool = False) -> Message:
    """Return a query that carries `data` to `node`, `inline` if it fits, and that expires after `timeout` seconds."""
    if inline and len(data) <= MAX_INLINE_BYTES:
        return Message(RecordDict(), node, "query", ttl=timeout, group_id=_inline_text(data))
    return Message(pack_bytes(data), node, "query", ttl=timeout)


def reply_message(request: Message, data: bytes) -> Message:
    """Return the reply that carries `data`. It is inline if `request` was, and `data` fits."""
    inline = is_inline(request) and len(data) <= MAX_INLINE_BYTES
    reply = Message(RecordDict() if inline else pack_bytes(data), reply_to=request)
    reply.metadata.group_id = _inline_text(data) if inline else ""
    return reply


def error_reply(request: Message) -> Message:
    """Return the one reply that a site sends for any failure, so that the coordinator learns nothing of its cause."""
    reply = Message(Error(_UNKNOWN_ERROR, "The site gave no answer."), reply_to=request)
    reply.metadata.group_id = ""
    return reply
