"""Flower as the transport of a deployment. It carries bytes, and knows nothing of what they mean."""

from typing import Any

from hushgrad.flower.installation import require_flower
from hushgrad.lazy import exports

__all__ = ["client_app", "server_app"]
_find = exports(__name__, dict.fromkeys(__all__, "apps"))


def __getattr__(name: str) -> Any:
    if name in __all__:
        require_flower()
    return _find(name)
