"""Checks from below that a training set-up protects as claimed, and a look at what its noise buys."""

from hushgrad.analysis.audit.report import Audit
from hushgrad.analysis.audit.run import audit

__all__ = ["Audit", "audit"]
