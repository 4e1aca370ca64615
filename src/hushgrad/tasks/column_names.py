"""What the public name of a column or an array says of it: whether it identifies somebody or something."""

import re
from collections.abc import Collection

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
_CODING_SYSTEM = re.compile(
    r"(^| )(code|(zip|post|postal|area|diag|proc|occ) ?code|zip|fips|icd|diag|diagnosis|dx|drg|cpt|naics|sic|isco)( |$)"
)


def is_identifier(name: str) -> bool:
    """Return whether a column's name is that of an id, a row number, a person's name or a way to reach them."""
    return is_row_number(name) or is_personal(name) or _matches(_IMPERSONAL, name)


def is_personal(name: str) -> bool:
    """Return whether a column's name is that of a person's id, their name or a way to reach them."""
    return _matches(_PERSONAL, name)


def is_row_number(name: str) -> bool:
    """Return whether a column's name is one that a library gives to the numbers of the rows."""
    return bool(_ROW_NUMBERS.fullmatch(name))


def is_code(name: str) -> bool:
    """Return whether a column that is no identifier numbers its categories, as admission_type_id does."""
    return _words(name).endswith((" id", " key"))


def may_hold_codes(name: str) -> bool:
    """Return whether a column's name suggests numbers that stand for things, as postcodes and diagnoses do."""
    return bool(_CODING_SYSTEM.search(_words(name)))


def undeclared_identifiers(names: Collection[str], declared: Collection[str]) -> list[str]:
    """Return the columns among `names` that are left out as identifiers.

    An identifier that many rows share would pass the count threshold and be published as a category. So such a column
    is an input only if it is among those that a schema has `declared`.
    """
    return [name for name in names if name not in declared and is_identifier(name)]


def _words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()


def _matches(pattern: re.Pattern[str], name: str) -> bool:
    words = _words(name)
    return bool(pattern.search(words)) and not _DESCRIPTIVE.search(words)
