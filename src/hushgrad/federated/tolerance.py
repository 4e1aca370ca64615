"""How many of the clients in secure aggregation may collude or leave."""

import math
from dataclasses import dataclass

from hushgrad import checks
from hushgrad.accounting import limits
from hushgrad.errors import SettingError


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """What secure aggregation withstands, as fractions of each sum's clients from 0 to below 1.

    Under distributed trust, tolerating more adds noise. At least 2 clients of a sum must be neither corrupt nor gone.

    Attributes:
        corrupt: The fraction that may pool all that they know with the server. The count rounds up, since every client
            knows its own noise share and sees the model: at 0, the guarantee does not hold against a client.
        dropout: The fraction that may leave. The count rounds down. If more do, the sum is lost.
    """

    corrupt: float = 0.1
    dropout: float = 0.1

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            fraction = checks.number(f"The tolerance's {name}", value, "at least 0 and below 1", lambda x: 0 <= x < 1)
            limits.set_fields(self, **{name: fraction})

    def counts(self, cohort: int) -> tuple[int, int]:
        """Turn the fractions into counts.

        Args:
            cohort: The number of clients in the sum.

        Returns:
            How many may be corrupt, and how many may leave.

        Raises:
            SettingError: If fewer than 2 would be left.
        """
        corrupt, dropouts = self._unchecked_counts(cohort)
        if cohort - corrupt - dropouts < 2:
            raise SettingError(
                f"Of a cohort of {cohort}, {corrupt} may be corrupt and {dropouts} may drop out, which leaves fewer "
                "than 2 to hide among in a secure sum. Lower the tolerance, add clients, or choose trust 'local' "
                "without secure_sum."
            )
        return corrupt, dropouts

    def fitted(self, cohort: int) -> tuple[int, int]:
        """Return as many of the corrupt and the dropouts of `counts` as a `cohort` of 2 or more has room for."""
        corrupt, dropouts = self._unchecked_counts(cohort)
        corrupt = min(corrupt, cohort - 2)
        return corrupt, min(dropouts, cohort - 2 - corrupt)

    def _unchecked_counts(self, cohort: int) -> tuple[int, int]:
        # The slack keeps a product that should be whole, such as 0.1 * 30, from rounding the wrong way.
        corrupt = math.ceil(self.corrupt * cohort * (1 - 1e-12))
        dropouts = math.floor(self.dropout * cohort + 1e-9)
        return corrupt, dropouts
