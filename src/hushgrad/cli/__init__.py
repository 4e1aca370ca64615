"""The `hushgrad` command. Commands import what they need when they run, so that `--help` is quick."""

import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from hushgrad.cli import output
from hushgrad.cli.audit import audit
from hushgrad.cli.bundles import HeadedCommand, unbundled
from hushgrad.cli.calibrate import calibrate
from hushgrad.cli.coordinate import coordinate
from hushgrad.cli.epsilon import epsilon
from hushgrad.cli.evaluate import evaluate
from hushgrad.cli.explain import explain
from hushgrad.cli.export import export
from hushgrad.cli.federate import federate
from hushgrad.cli.finetune import finetune
from hushgrad.cli.hold_key import hold_key
from hushgrad.cli.instances import instances
from hushgrad.cli.join import join
from hushgrad.cli.keys import keys
from hushgrad.cli.ledger import ledger
from hushgrad.cli.loopback import loopback
from hushgrad.cli.manifest import manifest
from hushgrad.cli.plan import plan
from hushgrad.cli.predict import predict
from hushgrad.cli.study import study
from hushgrad.cli.train import train
from hushgrad.cli.tune import tune
from hushgrad.cli.verify import verify
from hushgrad.errors import HushgradError
from hushgrad.stages import stages_shown
from hushgrad.version import __version__

# Typer's own tracebacks can print local variables, which here hold private data.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
_COMMANDS = (
    train,
    predict,
    explain,
    export,
    federate,
    evaluate,
    plan,
    study,
    tune,
    instances,
    audit,
    verify,
    ledger,
    epsilon,
    calibrate,
    keys,
    manifest,
    coordinate,
    join,
    finetune,
    hold_key,
    loopback,
)
for command in _COMMANDS:
    app.command(cls=HeadedCommand)(unbundled(command))


def _show_version(asked: bool) -> None:
    if asked:
        output.say(f"hushgrad {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Train PyTorch models under differential privacy.

    \b
    To try it: hushgrad train example:adult --epsilon 1
    """


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit: with 0 on success, 1 if an audit or a check fails, 2 on bad input, and 130 on Ctrl-C."""
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    try:
        with warnings.catch_warnings(), stages_shown():
            warnings.showwarning = lambda message, *_, **__: output.tell(f"Warning: {message}")
            app(arguments, prog_name="hushgrad", obj=arguments)
    except HushgradError as error:
        output.tell(f"Error: {error}")
        sys.exit(2)
    except OSError as error:
        path = f" {str(error.filename)!r:.200}" if error.filename else ""
        output.tell(f"Error: The system cannot use the path or address{path}: {error.strerror or error}.")
        sys.exit(2)
