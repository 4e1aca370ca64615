"""Flower as the transport of a deployment. It carries bytes, and knows nothing of what they mean.

`server_app` and `client_app` are for a federation that runs Flower's own commands, and use only Flower's public API.
`hushgrad coordinate` and `hushgrad join` embed a SuperLink and a SuperNode, which takes more: all of that is in
`internals`.
"""

from typing import TYPE_CHECKING, Any

from hushgrad.flower.installation import require_flower
from hushgrad.lazy import exports

if TYPE_CHECKING:
    from hushgrad.flower.apps import client_app, server_app

__all__ = ["client_app", "server_app"]
_find = exports(__name__, dict.fromkeys(__all__, "apps"))


def __getattr__(name: str) -> Any:
    if name in __all__:
        require_flower()
    return _find(name)
