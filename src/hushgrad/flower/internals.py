"""Messages in Flower's object store, which holds each as a tree of parts that arrive one by one."""

from flwr.app import Message
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.object_store import ObjectStore


def put(store: ObjectStore, message: Message) -> str:
    """Store every part of `message`, and give it the id that is returned."""
    with no_object_id_recompute():
        _name(message, message.object_id)
        store.preregister(message.metadata.run_id, get_object_tree(message))
        for name, part in get_all_nested_objects(message).items():
            store.put(name, part.deflate())
    return message.metadata.message_id


def take(store: ObjectStore, name: str) -> Message | None:
    """Remove a message and return it. None while parts of it are still to come."""
    parts = {part.object_id: store.get(part.object_id) for part in iterate_object_tree(store.get_object_tree(name))}
    arrived = {part: content for part, content in parts.items() if content}
    if len(arrived) < len(parts):
        return None
    store.delete(name)
    message = inflate_object_from_contents(name, arrived)
    if not isinstance(message, Message):
        raise ValueError("The object is not a message.")
    _name(message, name)
    return message


def _name(message: Message, name: str) -> None:
    # The id has no setter: Flower's own runtime writes it this way.
    message.metadata.__dict__["_message_id"] = name
