"""The table of commands. Only the module of the one that was asked for is imported."""

import io
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from quoral.cli.output import FAILED, MISUSED, say
from quoral.core.error_records import message_of
from quoral.core.errors import QuoralError, UsageError
from quoral.core.redaction import redact

_COMMANDS = (
    "init",
    "run",
    "worker",
    "serve",
    "pauses",
    "answer",
    "spend",
    "check",
    "describe",
    "record",
    "tune",
    "compare",
    "studio",
)
"""Each is the function of that name in the module of that name, or in its package's `command`."""
_PACKAGES = ("run", "describe")
_GROUPS = {
    "runs": "List, read, cancel, retry, fork, export, import and prune stored executions.",
    "generate": "Write code for a workflow.",
}
"""Each is a module, which lists its commands in `COMMANDS`."""


class _LazyCommands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """A usage error repeats the word that it refuses, which may be a store's address with its password."""
        try:
            return super().invoke(ctx)
        except typer.TyperException as error:
            error.message = redact(error.message)
            raise


def run_command(arguments: Sequence[str]) -> None:
    """Run the command that `arguments` name, and exit. A `QuoralError` becomes one message."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        _build(arguments[0] if arguments else "")(arguments, prog_name="quoral")
    except QuoralError as error:
        say(f"error: {message_of(error)}")
        sys.exit(MISUSED if isinstance(error, UsageError) else FAILED)


def _build(first: str) -> typer.Typer:
    is_known = first in _COMMANDS or first in _GROUPS or first == "--version"
    app = _typer("Run LLM agents in parallel, and go on as soon as enough good answers are in.")
    app.callback()(_options)
    for name in [first] if is_known else [*_COMMANDS, *_GROUPS]:
        if name in _COMMANDS:
            module = import_module(f"quoral.cli.{name}.command" if name in _PACKAGES else f"quoral.cli.{name}")
            app.command(name)(getattr(module, name))
        elif name in _GROUPS:
            app.add_typer(group := _typer(_GROUPS[name]), name=name)
            for word, function in import_module(f"quoral.cli.{name}").COMMANDS.items():
                group.command(word)(function)
    return app


def _typer(about: str) -> typer.Typer:
    return typer.Typer(
        cls=_LazyCommands,
        help=about,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"quoral {version('quoral')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass
