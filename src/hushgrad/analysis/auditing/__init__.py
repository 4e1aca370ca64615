"""Checks from below that a training set-up protects as claimed, and a look at what its noise buys."""

from hushgrad.analysis.auditing.conducting import audit
from hushgrad.analysis.auditing.reporting import Audit

__all__ = ["Audit", "audit"]
