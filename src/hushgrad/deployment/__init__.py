"""A federation of separate machines: a shared manifest, sites that enforce it, and a coordinator without data.

The parties exchange only bytes. Nothing here opens a connection.
"""

from typing import TYPE_CHECKING

from hushgrad.lazy import exports

if TYPE_CHECKING:
    from hushgrad.deployment.coordinator import Coordinator, Result
    from hushgrad.deployment.identity import public_key
    from hushgrad.deployment.manifest import Manifest
    from hushgrad.deployment.network import Transport
    from hushgrad.deployment.policy import Policy
    from hushgrad.deployment.readiness import Preflight, preflight
    from hushgrad.deployment.site import Site

__all__ = ["Coordinator", "Manifest", "Policy", "Preflight", "Result", "Site", "Transport", "preflight", "public_key"]

__getattr__ = exports(
    __name__,
    {
        "Coordinator": "coordinator",
        "Manifest": "manifest",
        "Policy": "policy",
        "Preflight": "readiness",
        "Result": "coordinator",
        "Site": "site",
        "Transport": "network",
        "preflight": "readiness",
        "public_key": "identity",
    },
)
