"""Chats: checking a list of messages, and finding the assistant's turns in what a chat template makes of it.

Few templates mark those turns, and many write a turn differently once another follows it. So a turn is found by
rendering the chat again with that message replaced by a placeholder: it is the part of the text that changes.
"""

import bisect
import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from hushgrad.aliases import JsonObject, JsonValue
from hushgrad.errors import DataError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ASSISTANT = "assistant"
ROLES = ("system", "developer", "user", ASSISTANT, "tool")
MAX_MESSAGES = 1000

_PLACEHOLDER = {"role": ASSISTANT, "content": "\ue000"}  # a character for private use
_FORM = 'Write a chat as [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}].'

Chat = list[JsonObject]


class BadRecord(DataError):
    """A text or chat that cannot be used. Its message follows the column's name, and quotes nothing of the record."""


def parse_chat(cell: object) -> Chat:
    """Return the messages in a table's cell, which is a list or its JSON text. Every content becomes one text.

    Raises:
        BadRecord: If the cell is not a list of messages with known roles and text as their content.
    """
    if isinstance(cell, str):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            raise BadRecord(f"is not JSON. {_FORM}") from None
    if not isinstance(cell, list) or not cell:
        raise BadRecord(f"is not a list of messages. {_FORM}")
    if len(cell) > MAX_MESSAGES:
        raise BadRecord(f"has more than {MAX_MESSAGES:,} messages. Divide it into several chats of the same unit.")
    try:
        return [_message(entry, number) for number, entry in enumerate(_own_part(cell), start=1)]
    except RecursionError:
        raise BadRecord(f"is nested too deeply. {_FORM}") from None


def _own_part(value: JsonValue) -> JsonValue:
    """Return `value` without what other records can put into it, and a template would write out.

    Parquet and data frames give every object the keys that any has, in the order in which they were first seen, and
    write 1 as 1.0 if any has a fraction there. So nulls are dropped, and keys are sorted, with a tool's name first.
    """
    if isinstance(value, Mapping):
        keys = sorted(value, key=lambda key: (key != "name", str(key)))
        return {key: _own_part(value[key]) for key in keys if value[key] is not None}
    if isinstance(value, list):
        return [_own_part(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _message(entry: object, number: int) -> JsonObject:
    if not isinstance(entry, Mapping) or entry.get("role") not in ROLES:
        raise BadRecord(f"has no known role in message {number}. A role is one of {', '.join(ROLES)}. {_FORM}")
    content = entry.get("content", "" if entry.get("tool_calls") else None)
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
        content = "".join(map(str, parts)) if all(isinstance(part, str) for part in parts) else None
    if not isinstance(content, str):
        raise BadRecord(f"has no text as the content of message {number}. {_FORM}")
    return {**entry, "content": content}


def render(tokenizer: "PreTrainedTokenizerBase", chat: Chat, *, as_prompt: bool = False) -> str:
    """Return `chat` as the tokenizer's template writes it. A prompt ends with the start of the assistant's turn."""
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=as_prompt)
    except Exception as error:  # A template raises what it likes, and its message may quote the chat.
        raise BadRecord(
            f"is refused by the model's chat template ({type(error).__name__}). Many templates need the user and the "
            "assistant to take turns, and some take no system message."
        ) from None
    # JSON can spell half of a surrogate pair, which a tokenizer cannot take.
    return text.encode(errors="replace").decode()


def assistant_spans(tokenizer: "PreTrainedTokenizerBase", chat: Chat, text: str) -> Iterator[tuple[int, int]]:
    """Yield where each of the assistant's messages starts and ends in `text`, which is the rendered `chat`."""
    for index, message in enumerate(chat):
        if message["role"] == ASSISTANT:
            other = render(tokenizer, [*chat[:index], _PLACEHOLDER, *chat[index + 1 :]])
            start = _shared_length(text, other)
            yield start, len(text) - _shared_length(text[start:][::-1], other[start:][::-1])


def _shared_length(first: str, second: str) -> int:
    """Return how many characters the two texts start with in common."""
    return bisect.bisect(range(len(first)), False, key=lambda index: not second.startswith(first[: index + 1]))
