"""`quoral init`."""

from importlib.resources import files
from pathlib import Path
from shlex import quote
from typing import Annotated

import typer

from quoral.cli.output import say
from quoral.core.errors import UsageError
from quoral.tables.files import file_errors

_FILES = ("triage.py", "test_triage.py")
_NEXT = """quoral run triage.py --input '{"text": "I was charged twice."}'"""


def init(folder: Annotated[Path, typer.Argument(help="Where to write. It is made if need be.")] = Path()) -> None:
    """Write a small working workflow and its test. Never overwrites a file."""
    if taken := [str(folder / name) for name in _FILES if (folder / name).exists()]:
        raise UsageError(f"nothing was written, because there is already {' and '.join(taken)}")
    with file_errors(folder, "write in"):
        folder.mkdir(parents=True, exist_ok=True)
        for name in _FILES:
            with (folder / name).open("xb") as file:
                file.write(files("quoral.cli").joinpath("starter", f"{name}.txt").read_bytes())
            say(f"wrote {folder / name}")
    steps = [f"cd {quote(str(folder))}"] * (folder != Path()) + [_NEXT, "pytest"]
    say("\nNext:\n" + "\n".join(f"  {step}" for step in steps))
