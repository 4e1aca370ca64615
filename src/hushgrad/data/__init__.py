"""A user's data: its records, the units that own them, and the checks that reading it keeps no state."""

from hushgrad.data.units import Population, Units
from hushgrad.data.validators import refuse_stateful_clients

__all__ = ["Population", "Units", "refuse_stateful_clients"]
