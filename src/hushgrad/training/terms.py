"""Names that are moving to `plan` and `resume_key`."""

from hushgrad.mechanism.assumptions import unit_for
from hushgrad.training.plan import diagnostics_from, side_releases
from hushgrad.training.resume_key import digest, multipliers

__all__ = ["diagnostics_from", "digest", "multipliers", "side_releases", "unit_for"]
