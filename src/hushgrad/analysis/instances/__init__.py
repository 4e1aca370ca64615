"""How much each record leaks, which is often far less than the worst case. Every figure here is itself private."""

from hushgrad.analysis.instances.report import InstancePrivacy
from hushgrad.analysis.instances.run import instance_privacy

__all__ = ["InstancePrivacy", "instance_privacy"]
