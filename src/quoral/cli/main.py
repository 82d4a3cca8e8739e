"""The entry point of the `quoral` command. Its imports wait until Ctrl-C can be caught."""

import sys
from collections.abc import Sequence

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        from quoral.cli.commands import run_command

        run_command(sys.argv[1:] if arguments is None else arguments)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
