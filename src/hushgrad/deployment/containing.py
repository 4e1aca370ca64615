"""Keeping errors at the site: their text goes to its own log, and one record's failure changes no reply."""

import os
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from hushgrad.deployment.wire import Code, Refusal
from hushgrad.errors import ModelError
from hushgrad.gradients.internals import current_level
from hushgrad.gradients.passes import Loss
from hushgrad.gradients.screening import checked_loss

LOG = "site.log"
LARGEST_LOG = 16 << 20
_NOTICE = "INTERNAL: this log may quote private records. Protect it as you do them, and do not share it.\n"


class Containment:
    def __init__(self, folder: Path, report: Callable[[str], None] | None) -> None:
        self._file, self._report = folder / LOG, report
        self._running = self._told = False

    def begin(self) -> None:
        """Until now a guarded function's errors were raised, for the site's operator to mend."""
        self._running = True

    def log(self, line: str, detail: str = "") -> None:
        """A full disk must not turn an error that depends on a record into a refusal, so this never raises."""
        self._told = False
        with suppress(OSError):
            if self._file.exists() and self._file.stat().st_size > LARGEST_LOG:
                self._file.replace(self._file.with_name(f"{LOG}.old"))
            opener = partial(os.open, mode=0o600)
            with open(self._file, "a", encoding="utf-8", errors="backslashreplace", opener=opener) as file:
                file.write(f"{'' if file.tell() else _NOTICE}{time.strftime('%Y-%m-%d %H:%M:%S')} {line}\n{detail}")
        if self._report is not None:
            with suppress(Exception):
                self._report(line)

    def refuse(self, asked: str, error: BaseException) -> Code:
        """All of `error` that may leave the site."""
        if isinstance(error, Refusal):
            self.log(f"Refused {asked}: {error}")
            return error.code
        self._log_error(f"Failed to answer {asked}.", error)
        return Code.FAILED

    def guard(self, function: Callable[..., Any], instead: Callable[..., Any]) -> Callable[..., Any]:
        """`function` of one example, or `instead` where that raises.

        A refusal in its place would tell the coordinator that a certain record is here, and was drawn.
        """

        def guarded(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except (Exception, SystemExit) as error:
                if not self._running:
                    raise
                if current_level() is not None:
                    # Among other examples. The engine then runs each alone, unless it takes the error for a refusal.
                    if isinstance(error.__cause__ or error, ModelError | SystemExit):
                        raise RuntimeError("an example raised an error") from None
                    raise
                if not self._told:
                    self._log_error("An example raised an error, and counts as zero.", error)
                    self._told = True
                return instead(*arguments)

        return guarded

    def guard_loss(self, loss: Loss) -> Loss:
        """The engine refuses a result that is not a loss, which would tell as much as an error."""

        def reduced(model: nn.Module, batch: Any) -> Tensor:
            value = loss(model, batch)
            return checked_loss(value.mean()) if self._running else value

        return _posing_as(loss, self.guard(reduced, _no_gradient))

    def _log_error(self, line: str, error: BaseException) -> None:
        self.log(f"{line} See {str(self._file)!r}.", "".join(traceback.format_exception(error)))


def _posing_as(loss: Callable[..., Any], wrapper: Loss) -> Callable[..., Any]:
    """`wrapper` in the outward form of `loss`, by which the engine finds the objects whose changes it must undo."""
    if isinstance(loss, partial):
        return partial(_posing_as(loss.func, wrapper), *loss.args, **loss.keywords)
    owner = loss.__self__ if isinstance(loss, MethodType) else loss
    return MethodType(lambda *arguments, **_: wrapper(*arguments[-2:]), owner)


def _no_gradient(model: nn.Module, _: object) -> Tensor:
    """A loss whose gradient is not finite, so that its unit contributes zero."""
    return torch.stack([weight.sum() for weight in model.parameters() if weight.requires_grad]).sum() * torch.nan
