"""Each command's help, with its options as a table."""

import inspect
from collections.abc import Iterator

import click

from fleetprof_cli.main import cli
from tools.reference.markdown import code, table, text


def page() -> Iterator[str]:
    root = click.Context(cli, info_name="fleetprof", show_default=True)
    yield "# Commands"
    yield from _paragraphs(cli)
    for name in cli.list_commands(root):
        command = cli.get_command(root, name)
        assert command is not None
        context = click.Context(command, parent=root, info_name=name)
        yield f"## fleetprof {name}"
        yield code(" ".join([context.command_path, *command.collect_usage_pieces(context)]))
        yield from _paragraphs(command)
        options = (param for param in command.params if isinstance(param, click.Option))
        records = filter(None, (option.get_help_record(context) for option in options))
        yield table(("option", "meaning"), ((code(flags), help) for flags, help in records))


def _paragraphs(command: click.Command) -> Iterator[str]:
    return map(text, inspect.cleandoc(command.help or "").split("\n\n"))
