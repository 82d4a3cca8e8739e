"""The entry point of the `quoral` command. It imports the rest only once it can catch Ctrl-C."""

import sys
from collections.abc import Sequence

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> None:
    """Run `quoral` with `arguments`, by default those of the process. Raises `SystemExit`."""
    try:
        from quoral.cli.commands import run_command

        run_command(sys.argv[1:] if arguments is None else arguments)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
