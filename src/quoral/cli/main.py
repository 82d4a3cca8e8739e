"""The entry point of the `quoral` command. It imports the rest only once it can catch Ctrl-C."""

import gc
import sys
from collections.abc import Sequence

_INTERRUPTED = 130
_OBJECTS_PER_COLLECTION = 50_000
"""With Python's default, the collector takes a fifth of the time by scanning imports and calls still in flight."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run `quoral` with `arguments`, by default those of the process. Raises `SystemExit`."""
    if arguments is None:  # The process is the command, and not a program that calls it.
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        from quoral.cli.commands import run_command

        run_command(sys.argv[1:] if arguments is None else arguments)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
