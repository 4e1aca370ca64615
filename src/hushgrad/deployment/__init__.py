"""A federation of separate machines: a shared manifest, sites that enforce it, and a coordinator without data.

The parties exchange only bytes. Nothing here opens a connection.
"""

from typing import TYPE_CHECKING

from hushgrad.lazy import exports

if TYPE_CHECKING:
    from hushgrad.deployment.coordinator import Coordinator, Result
    from hushgrad.deployment.fine_tuning import FineTuned, fine_tune
    from hushgrad.deployment.identity import public_key
    from hushgrad.deployment.manifest import Manifest
    from hushgrad.deployment.network import Transport
    from hushgrad.deployment.policy import Policy
    from hushgrad.deployment.readiness import Preflight, preflight
    from hushgrad.deployment.secagg_key_holder import KeyHolder
    from hushgrad.deployment.site import Site

__all__ = [
    "Coordinator",
    "FineTuned",
    "KeyHolder",
    "Manifest",
    "Policy",
    "Preflight",
    "Result",
    "Site",
    "Transport",
    "fine_tune",
    "preflight",
    "public_key",
]

__getattr__ = exports(
    __name__,
    {
        "Coordinator": "coordinator",
        "FineTuned": "fine_tuning",
        "KeyHolder": "secagg_key_holder",
        "Manifest": "manifest",
        "Policy": "policy",
        "Preflight": "readiness",
        "Result": "coordinator",
        "Site": "site",
        "Transport": "network",
        "fine_tune": "fine_tuning",
        "preflight": "readiness",
        "public_key": "identity",
    },
)
