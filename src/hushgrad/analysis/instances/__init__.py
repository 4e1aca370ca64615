"""How much each record leaks, which is often far less than the worst case. Every figure here is itself private."""

from hushgrad.analysis.instances.conducting import instance_privacy
from hushgrad.analysis.instances.reporting import InstancePrivacy

__all__ = ["InstancePrivacy", "instance_privacy"]
