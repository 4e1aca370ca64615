"""A released model in words, from its model.json: what it predicts, from what, and which data values it shows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from hushgrad.accounting.formatting import counted
from hushgrad.aliases import JsonObject, JsonValue
from hushgrad.report.blocks import Block, Facts
from hushgrad.report.text import cell_text, shortened

_MAX_NAME_WIDTH = 40
_MAX_NAMES_IN_SUMMARY = 10
_MAX_VALUES_IN_TABLE = 100


@dataclass(frozen=True)
class ModelDescription:
    """What a model.json says. A task file's own description may hold anything, so each part is optional."""

    document: JsonObject

    @property
    def predicts(self) -> str | None:
        """What the model predicts, or None if that is not stated."""
        target = self._encoding.get("target")
        subject = _text(self.document.get("predicts")) or (f"the column {_quoted(target)}" if target else None)
        if self._classes:
            return f"{subject or 'a class'}: one of {_names(self._classes)}"
        return f"{subject}: a number" if subject and "range" in self._encoding else subject

    @property
    def inputs(self) -> str | None:
        """What the model predicts from, or None if that is not stated."""
        parts = [_text(self.document.get("inputs"))]
        if self._columns:
            names = [column["name"] for column in self._columns]
            parts.append(f"{counted(len(names), 'column')}: {_names(names)}")
        shape = self._encoding.get("row_shape")
        if not any(parts) and isinstance(shape, list):
            size = " by ".join(map(str, shape))
            parts.append(f"images of {size} values" if "axes" in self._encoding else f"arrays of {size} values")
        return "; and ".join(filter(None, parts)) or None

    @property
    def shown_values(self) -> str | None:
        """A sentence on the values from the data that model.json shows as they are, or None if it shows none."""
        if not self._is_schema:
            return None
        categories = {column["name"]: len(_categories(column)) for column in self._columns if _categories(column)}
        numeric = [column for column in self._columns if _cut_points(column)]
        parts = ["the columns' names and the classes" if self._classes else "the columns' names"]
        if categories:
            parts.append(f"{counted(sum(categories.values()), 'category value')} of {_names(categories, most=4)}")
        if numeric:
            parts.append(f"typical values of {counted(len(numeric), 'numeric column')}")
        origin = "All were declared as public."
        if self._encoding.get("learned"):
            origin = "Values that were not declared as public were found with noise, within the guarantee."
        return f"In plain text: {'; '.join(parts)}. {origin} Appendix A lists them."

    def value_blocks(self) -> list[Block]:
        """Return each column with the values that model.json shows of it; nothing unless the model has a schema."""
        if not self._is_schema:
            return []
        outcome = _names(self._classes, most=_MAX_VALUES_IN_TABLE, width=None)
        rows = [(f"{self._encoding.get('target')} (predicted)", outcome or _numbers(self._encoding.get("range")))]
        for column in self._columns:
            categories = _names(_categories(column), most=_MAX_VALUES_IN_TABLE, width=None)
            rows.append((column["name"], "; ".join(filter(None, [categories, _numbers(_cut_points(column))]))))
        left_out = self._encoding.get("left_out")
        if isinstance(left_out, list):
            rows += [(str(name), "Only its name: the model does not use it") for name in left_out]
        note = "model.json has every value in full, with estimates of how common each is. Dates stand there as numbers."
        return [Facts(rows), note]

    @property
    def _encoding(self) -> Mapping[str, JsonValue]:
        encoding = self.document.get("encoding")
        return encoding if isinstance(encoding, Mapping) else {}

    @property
    def _classes(self) -> list[JsonValue]:
        classes = self.document.get("class_names")
        return classes if isinstance(classes, list) else []

    @property
    def _is_schema(self) -> bool:
        """Whether Hushgrad wrote the encoding, from a table's columns. A task file's own has no such format."""
        return self._encoding.get("format") == "hushgrad-schema" or self._encoding.get("kind") == "schema"

    @property
    def _columns(self) -> list[JsonObject]:
        return self._encoding.get("columns", []) if self._is_schema else []


def _text(value: JsonValue) -> str | None:
    return value.strip() if isinstance(value, str) else None


def _categories(column: JsonObject) -> list[JsonValue]:
    """Return the texts and the common numbers, such as codes, that have a feature each."""
    return [*column.get("categories", ()), *(f"{number:.15g}" for number in column.get("values", ()))]


def _cut_points(column: JsonObject) -> list[float]:
    return column.get("knots") or column.get("thresholds") or []


def _numbers(values: Iterable[float] | None) -> str:
    return ", ".join(cell_text(value).replace(",", "") for value in values or ())


def _quoted(name: JsonValue, width: int | None = _MAX_NAME_WIDTH) -> str:
    return f"“{name if width is None else shortened(str(name), width)}”"


def _names(
    names: Iterable[JsonValue], *, most: int = _MAX_NAMES_IN_SUMMARY, width: int | None = _MAX_NAME_WIDTH
) -> str:
    listed = list(names)
    shown = ", ".join(_quoted(name, width) for name in listed[:most])
    return f"{shown} and {len(listed) - most:,} more" if len(listed) > most else shown
