"""A MkDocs hook that writes every command's options into the manual, from the program's own `--help`."""

import typer.main

from hushgrad.cli import app

MARKER = "<!-- every command's help -->"


def on_page_markdown(markdown: str, **_: object) -> str:
    """Return the page with the marker, if it has one, replaced by a section for each command."""
    if MARKER not in markdown:
        return markdown
    sections = []
    for name, command in typer.main.get_command(app).commands.items():
        context = command.context_class(command, info_name=f"hushgrad {name}", terminal_width=100)
        sections.append(f"### hushgrad {name}\n\n```text\n{command.get_help(context)}\n```")
    return markdown.replace(MARKER, "\n\n".join(sections))
