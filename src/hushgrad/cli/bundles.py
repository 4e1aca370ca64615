"""Options that several commands take, declared once as a bundle and shown under one heading in `--help`."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, get_args

from typer.core import TyperCommand

from hushgrad.aliases import KeywordArguments
from hushgrad.errors import SettingError

Given = KeywordArguments


@dataclass(frozen=True, eq=False)
class Bundle:
    """A command's parameter of type `Annotated[Given, bundle]` receives those of `options` that the user gave.

    Paths arrive absolute, because a task file may change the working directory as it loads.
    """

    heading: str
    options: Mapping[str, object]

    def only(self, *names: str) -> "Bundle":
        """Return a bundle of just these options, under the same heading."""
        return Bundle(self.heading, {name: self.options[name] for name in names})

    def without(self, *names: str) -> "Bundle":
        """Return a bundle of all the other options, under the same heading."""
        return self.only(*(name for name in self.options if name not in names))

    def parameters(self) -> list[inspect.Parameter]:
        """Return a keyword parameter for each option, as Typer reads them from a signature."""
        found = []
        for name, annotation in self.options.items():
            kind, option = get_args(annotation)
            option = copy.copy(option)
            option.rich_help_panel = self.heading
            default = False if kind is bool else None
            found.append(
                inspect.Parameter(
                    name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
                )
            )
        return found

    def take_from(self, arguments: KeywordArguments) -> Given:
        """Remove this bundle's options from `arguments`, and return those that the user gave."""
        values = {name: arguments.pop(name) for name in self.options}
        return {
            name: value.absolute() if isinstance(value, Path) else value
            for name, value in values.items()
            if value is not None and value is not False
        }


def unbundled(command: Callable[..., None]) -> Callable[..., None]:
    """Return `command` with the signature that Typer needs, in which every option is a parameter."""
    bundles = {}
    parameters = []
    for parameter in inspect.signature(command).parameters.values():
        bundle = getattr(parameter.annotation, "__metadata__", [None])[0]
        if isinstance(bundle, Bundle):
            bundles[parameter.name] = bundle
            parameters += bundle.parameters()
        else:
            parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))

    @wraps(command)
    def run(**arguments: Any) -> None:
        given = {name: bundle.take_from(arguments) for name, bundle in bundles.items()}
        command(**arguments, **given)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def flag_of(name: str) -> str:
    """Return the flag for a setting's Python name, such as "--batch-size" for "batch_size"."""
    return f"--{name.replace('_', '-')}"


class HeadedCommand(TyperCommand):
    """A command that refuses a repeated option, and shows its options under headings."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuse a repeated option. Click would keep the last, and spend budget on a run that nobody asked for."""
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter(given).items():
            if count > 1 and not parameter.multiple:
                raise SettingError(f"{parameter.opts[0]} is given {count} times. Give it once.")
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """List the options under their headings. Typer does so only in its boxed help, which is slow to load."""
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            # The Typer that Flower requires loses an argument's help, and escapes brackets, under Click 8.5.
            is_argument = parameter.param_type_name == "argument"
            if is_argument:
                vars(parameter)["help"] = get_args(self.callback.__annotations__[str(parameter.name)])[1].help
            record = parameter.get_help_record(ctx)
            if record:
                heading = getattr(parameter, "rich_help_panel", None) or ("Arguments" if is_argument else "Options")
                sections.setdefault(heading, []).append((record[0], record[1].replace("\\[", "[")))
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)
