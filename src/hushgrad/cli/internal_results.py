"""Saving and printing the result of a command that no guarantee covers."""

from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from hushgrad.aliases import JsonObject
from hushgrad.cli import output
from hushgrad.files import check_run_folder

if TYPE_CHECKING:
    from hushgrad.report import Page


class InternalResult(Protocol):
    """A result that has a report, and figures that JSON can hold."""

    def page(self) -> "Page": ...

    def to_dict(self) -> JsonObject: ...


class InternalFolder:
    """The folder that such a result goes to. `kind` names its file of figures.

    It is checked and made absolute before the work begins, as a task file may change the working directory.
    """

    def __init__(self, out: Path, kind: str, *, overwrite: bool) -> None:
        check_run_folder(out, overwrite=overwrite)
        self._shown = out / "internal"
        self._path = out.absolute()
        self._kind = kind
        self._overwrite = overwrite

    def deliver(self, result: InternalResult, *, as_json: bool, summary: JsonObject | None = None) -> None:
        """Write the report and its figures, and print the result, or its `summary` as JSON."""
        from hushgrad.analysis.experiments.output import write_results

        data = result.to_dict()
        write_results(self._path, result.page(), data, overwrite=self._overwrite, kind=self._kind)
        paths = {"report": str(self._shown / "report.html"), "figures": str(self._shown / f"{self._kind}.json")}
        text = f"{result}\n\nThe whole report, with its charts: {paths['report']}"
        output.result({**(summary or data), "paths": paths}, text, as_json=as_json)
