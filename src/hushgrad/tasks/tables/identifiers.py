"""Columns that identify somebody or something, judged by their public names alone.

An identifier that many rows share would pass the count threshold and be published as a category. So such a column is
an input only if a schema lists it.
"""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from hushgrad.errors import DataError, UtilityWarning
from hushgrad.tasks.tables.cells import Cells
from hushgrad.tasks.tables.schema import Schema

HOW_TO_KEEP = 'To learn from one, list it in a schema (--schema): {"columns": [{"name": ..., "kind": "category"}]}.'

_MAX_NAMED = 12
_WORD = re.compile(r"[A-Z]{2,}s(?![a-z])|[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ROW_NUMBERS = re.compile(r"unnamed: 0(\.\d+)?|__index_level_\d+__|\.\.\.1|row\.?names|index", re.IGNORECASE)

# The patterns below are matched against a name's words, in lower case and divided by single spaces.
_PERSON = (
    "(patient|pat|pt|person|individual|subject|u?subj|participant|respondent|user|customer|cust|client|member|"
    "beneficiary|employee|emp|staff|student|applicant|passenger|donor|doctor|physician|nurse|mother|father|child)"
)
_RECORD = (
    "(record|row|case|chart|study|visit|encounter|admission|stay|sample|specimen|accession|claim|order|invoice|ticket|"
    "transaction|loan|account|acct|card|policy|insurance|licen[cs]e|serial|household|family|hospital|device|session)"
)
_NUMBER = "(id|no|nr|nbr|num|number)"
_PERSONAL = re.compile(
    rf"(^| )({_PERSON} ?({_NUMBER}|ids|identifier|uuid|guid|key|code|ref|hash|name|initials)|id {_PERSON})$"
    r"|^(patient|person|subject|participant|respondent|user|customer|client|name|pid|uid|eid|seqn|nhs|mobile|tel)$"
    r"|(^| )(first|last|middle|full|given|family|maiden|nick|sur|fore|f|l) ?name$"
    r"|(^| )(mrn|ssn|npi|iban|passport|social security|national (id|insurance)|medical record|"
    rf"e ?mail|(tele|cell)?phone|fax|address|ip)( ?({_NUMBER}|hash|address|line|home|work))?$"
    rf"|(^| )(nhs|medicare|medicaid|tax|mobile|cell|contact) ?{_NUMBER}$"
)
_IMPERSONAL = re.compile(
    r"(^| )(id|ids|idno|idnum|uuid|guid|identifier)( |$)|(^| )key$"
    rf"|(^| ){_RECORD} ?{_NUMBER}$"
    rf"|({_RECORD}|patient|person|user|unique ?p|site|school|unit|store|item|product)id$"
)
# has_phone and admission_type_id describe a row, and do not identify one.
_DESCRIPTIVE = re.compile(
    r"^(has|is|flag|owns?|sent|n|num|number of|(years|months|time) at)( |$)"
    r"|(^| )(type|kind|category|class|status|source|disposition|level|sex|gender|race|ethnicity|diagnosis) (id|key)$"
    r"|(^| )id (type|status|verified)$"
)


def is_identifier(name: str) -> bool:
    """Return whether a column's name is that of an id, a row number, a person's name or a way to reach them."""
    return bool(_ROW_NUMBERS.fullmatch(name)) or _matches(_PERSONAL, name) or _matches(_IMPERSONAL, name)


def is_code(name: str) -> bool:
    """Return whether a column that is no identifier numbers its categories, as admission_type_id does."""
    return _words(name).endswith((" id", " key"))


def undeclared_identifiers(names: Collection[str], declared: Collection[str]) -> list[str]:
    """Return the columns among `names` that are left out as identifiers."""
    return [name for name in names if name not in declared and is_identifier(name)]


def check_identifiers(cells: Mapping[str, Cells], unknown: Sequence[str], schema: Schema, unit: str | None) -> None:
    """Warn which of the `unknown` inputs will be left out, and of signs that a row is not a person.

    `unit` is the column of unit ids, or None if each row is protected alone.
    """
    left_out = undeclared_identifiers(unknown, schema.kinds)
    if not left_out:
        return
    listed = ", ".join(f"{name!r:.40}" for name in left_out[:_MAX_NAMED])
    if len(left_out) > _MAX_NAMED:
        listed += f" and {len(left_out) - _MAX_NAMED} more"
    if len(left_out) == len(unknown) and not schema.columns:
        raise DataError(f"There is no column to learn from, as identifiers are left out: {listed}. {HOW_TO_KEEP}")
    if named := [name for name in left_out if not _ROW_NUMBERS.fullmatch(name)]:
        warnings.warn(f"Left out as identifiers: {listed}. {HOW_TO_KEEP}", UtilityWarning, stacklevel=3)
    if unit is not None:
        return
    for name in named:
        if (_matches(_PERSONAL, name) or name.lower() == "id") and _repeats(cells[name]):
            warnings.warn(
                f"Each row is protected alone, but rows share values of {name!r}. If those rows are one person's, the "
                "guarantee does not hold for that person. Name the column of people's ids with --unit (unit= in "
                "open_table, units= in fit). (Internal: no guarantee covers this.)",
                UtilityWarning,
                stacklevel=3,
            )
            return


def _words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()


def _matches(pattern: re.Pattern[str], name: str) -> bool:
    words = _words(name)
    return bool(pattern.search(words)) and not _DESCRIPTIVE.search(words)


def _repeats(cells: Cells) -> bool:
    places, labels = cells.labels()
    return int(np.count_nonzero(places >= 0)) > len(labels)
