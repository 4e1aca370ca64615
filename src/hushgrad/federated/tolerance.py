"""How many of the clients in a secure sum may collude or leave."""

import math
from dataclasses import dataclass

from hushgrad import checks
from hushgrad.accounting import limits
from hushgrad.errors import SettingError


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """Shares of each secure sum's clients. Under distributed trust, tolerating more adds noise.

    Attributes:
        corrupt: may pool all that they know with the server. The count rounds up, since every client knows its own
            share of the noise and sees the model: at 0, the guarantee does not hold against a client.
        dropout: may leave. The count rounds down. If more do, the sum is lost.
    """

    corrupt: float = 0.1
    dropout: float = 0.1

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            share = checks.number(f"The tolerance's {name}", value, "at least 0 and below 1", lambda x: 0 <= x < 1)
            limits.settle(self, **{name: share})

    def counts(self, cohort: int) -> tuple[int, int]:
        """The clients that may be corrupt, and those that may leave."""
        corrupt, dropouts = self._rounded(cohort)
        if cohort - corrupt - dropouts < 2:
            raise SettingError(
                f"Of a cohort of {cohort}, {corrupt} may be corrupt and {dropouts} may drop out, which leaves fewer "
                "than 2 to hide among in a secure sum. Lower the tolerance, add clients, or choose trust 'local' "
                "without secure_sum."
            )
        return corrupt, dropouts

    def fitted(self, cohort: int) -> tuple[int, int]:
        """As much of `counts` as a cohort of 2 or more has room for."""
        corrupt, dropouts = self._rounded(cohort)
        corrupt = min(corrupt, cohort - 2)
        return corrupt, min(dropouts, cohort - 2 - corrupt)

    def _rounded(self, cohort: int) -> tuple[int, int]:
        return math.ceil(self.corrupt * cohort * (1 - 1e-12)), math.floor(self.dropout * cohort + 1e-9)
