"""The audit: checks that a training set-up protects as claimed, and attacks that show what its noise buys."""

from hushgrad.analysis.audit.report import Audit
from hushgrad.analysis.audit.run import audit

__all__ = ["Audit", "audit"]
