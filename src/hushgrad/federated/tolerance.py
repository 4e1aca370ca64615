"""How many of a cohort may collude or leave under distributed trust."""

import math
from dataclasses import dataclass

from hushgrad import checks
from hushgrad.accounting import limits
from hushgrad.errors import SettingError


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """Shares of each round's cohort. The others' noise must suffice alone, so tolerating more adds noise.

    Attributes:
        corrupt: may pool all that they know with the server. The count rounds up, since every client knows its own
            share of the noise and sees the model: at 0, the guarantee does not hold against a client.
        dropout: may leave. The count rounds down. If more do, the round releases nothing.
    """

    corrupt: float = 0.1
    dropout: float = 0.1

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            share = checks.number(f"The tolerance's {name}", value, "at least 0 and below 1", lambda x: 0 <= x < 1)
            limits.settle(self, **{name: share})

    def counts(self, cohort: int) -> tuple[int, int]:
        """The clients that may be corrupt, and those that may leave."""
        corrupt, dropouts = math.ceil(self.corrupt * cohort * (1 - 1e-12)), math.floor(self.dropout * cohort + 1e-9)
        if cohort - corrupt - dropouts < 2:
            raise SettingError(
                f"Of a cohort of {cohort}, {corrupt} may be corrupt and {dropouts} may drop out, which leaves fewer "
                "than 2 to share the noise. Lower the tolerance, add clients, or choose trust 'local'."
            )
        return corrupt, dropouts

    def excess(self, cohort: int) -> float:
        """The noise of a whole cohort's shares over the noise that is accounted."""
        return math.sqrt(cohort / (cohort - sum(self.counts(cohort))))
