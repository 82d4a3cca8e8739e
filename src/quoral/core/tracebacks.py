"""The part of a traceback that is the user's own code. It never reads a variable's value."""

import os
import re
import traceback
from pathlib import Path

MAX_FRAMES = 20
_MAX_LINE_CHARS = 1_000
_QUORAL = f"{Path(__file__).parents[1]}{os.sep}"
_PYTHON = f"{Path(traceback.__file__).parent}{os.sep}", "<frozen "
_INSTALLED = re.compile(r"[\\/](?:site|dist)-packages[\\/]")
_CALLED_BY_QUORAL = frozenset(
    {"anthropic", "asyncpg", "httpx2", "mcp", "msgspec", "openai", "pydantic", "pydantic_ai", "pydantic_graph"}
)


def user_traceback(error: BaseException) -> str:
    """The user's frames as Python prints them, or nothing. Secrets are not yet masked."""
    return "\n".join(map(_describe, user_frames(error)))


def user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """The innermost of the user's frames.

    Frames of Quoral, Python and installed libraries are left out. A user's code may be installed too, so the
    package of the first frame that Quoral called counts as theirs.
    """
    frames: list[traceback.FrameSummary] = []
    first_package = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        file = frame.f_code.co_filename
        is_installed = _INSTALLED.search(file)
        if file.startswith(_QUORAL) or (file.startswith(_PYTHON) and not is_installed):
            continue
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        first_package = first_package or package
        if not is_installed or (package == first_package and package not in _CALLED_BY_QUORAL):
            frames.append(traceback.FrameSummary(file, line, frame.f_code.co_name, lookup_line=False))
    return frames[-MAX_FRAMES:]


def _describe(frame: traceback.FrameSummary) -> str:
    source = frame.line or ""
    place = f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}'
    return f"{place}\n    {source}" if 0 < len(source) <= _MAX_LINE_CHARS else place
