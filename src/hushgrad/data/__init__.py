"""A user's data: its records, the units that own them, and the checks that reading it keeps no state."""
