"""What a site offers in answer to an invitation, and the policy under which it then joins."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from hushgrad.accounting.ledger import recover_ledger
from hushgrad.aliases import FilePath, JsonObject, KeywordArguments
from hushgrad.deployment.account import LEDGER
from hushgrad.deployment.enrolment.invitation import Proposal
from hushgrad.deployment.identity import public_key
from hushgrad.deployment.manifest import Manifest, table_columns
from hushgrad.deployment.policy import Policy
from hushgrad.deployment.site_table import SiteTable
from hushgrad.errors import DataError, SettingError
from hushgrad.tables.headers import folded
from hushgrad.tables.schema import read_schema
from hushgrad.tables.table import quoted_list
from hushgrad.tasks.table_format import TableFormat

# A new ledger has room for this many runs like the first, unless the site gives its budget.
DEFAULT_RUNS = 3
_SIZE_DIGITS = 2
_MIN_UNITS = 10
# Another platform's accountant may find a slightly larger epsilon.
_EPSILON_SLACK = 1.001
_MAX_NAMES_SHOWN = 12


@dataclass(frozen=True, kw_only=True)
class Offer:
    """A site's `table`, and what it tells the coordinator of it: the names of its inputs, and a rounded `size`.

    Attributes:
        problems: A sentence on each column that looks wrong. They stay at the site.
    """

    table: SiteTable
    size: int
    problems: tuple[str, ...]

    @classmethod
    def read(
        cls,
        proposal: Proposal,
        data: FilePath,
        *,
        format: TableFormat | None,
        mapping: FilePath | None,
        size: int | None,
    ) -> Self:
        """Read and check a site's table. Without a `size`, its units for training are rounded to two digits."""
        schema = read_schema(proposal.task.get("schema", {}))
        declared = proposal.declared_columns
        table = SiteTable.read(
            data,
            target=proposal.target,
            unit=proposal.unit,
            inputs=declared if schema.closed else None,
            also=() if schema.closed else declared,
            format=format,
            mapping=mapping,
        )
        if not table.inputs:
            raise DataError(f"There is no column in {table.name} to learn from, beside the target and identifiers.")
        units = table.size * (1 - proposal.task.get("holdout", 0))
        if units < _MIN_UNITS:
            raise DataError(f"A site needs at least {_MIN_UNITS} units to train on, and {table.name} has fewer.")
        dropped = set(map(folded, proposal.drop))
        problems = table.problems(schema, [name for name in table.inputs if folded(name) not in dropped])
        return cls(table=table, size=size or round(float(f"{units:.{_SIZE_DIGITS}g}")), problems=tuple(problems))

    def to_dict(self) -> JsonObject:
        """Return what `--preflight --json` prints."""
        sent = {"columns": list(self.table.inputs), "declared_size": self.size}
        return {**sent, "ready": not self.problems, "problems": list(self.problems), "internal": ["ready", "problems"]}

    def __str__(self) -> str:
        names = ", ".join(self.table.inputs)
        return f"Enrolling tells the coordinator a size of about {self.size:,}, and these column names: {names}."

    def left_out(self, manifest: Manifest) -> list[str]:
        """Return the offered columns that `manifest` does not use. Refuse one that asks for any other."""
        _, asked = table_columns(manifest["task"])
        offered = set(map(folded, self.table.inputs))
        extra = [name for name in asked if folded(name) not in offered]
        if extra:
            raise SettingError(
                f"The terms need {quoted_list(extra, _MAX_NAMES_SHOWN)}, which this site does not offer. Give the "
                "table and mapping that it enrolled with. If these are the same, approve nothing."
            )
        used = set(map(folded, asked))
        return [name for name in self.table.inputs if folded(name) not in used]


def invited_policy(proposal: Proposal, folder: Path, limits: KeywordArguments, *, has_ledger: bool) -> Policy:
    """Return a site's policy from the `limits` that it gave. `has_ledger` says whether it named a ledger.

    By default it accepts the invitation's epsilon, and a new ledger has room for three such runs.
    """
    defaults: KeywordArguments = {"epsilon": _EPSILON_SLACK * proposal.epsilon}
    if not has_ledger and recover_ledger(folder / LEDGER, public_key(folder)) is None:
        defaults["budget"] = float(f"{DEFAULT_RUNS * proposal.epsilon:.12g}")
    return Policy(**defaults | limits)
