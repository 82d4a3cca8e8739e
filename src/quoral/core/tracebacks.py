"""The part of a traceback that is the user's own code. It never reads a variable's value."""

import os
import site
import sysconfig
import traceback
from functools import cache
from pathlib import Path

MAX_FRAMES = 20
_MAX_LINE_CHARS = 1_000
_CALLED_BY_QUORAL = frozenset(
    {"anthropic", "asyncpg", "httpx2", "mcp", "msgspec", "openai", "pydantic", "pydantic_ai", "pydantic_graph"}
)


def user_traceback(error: BaseException) -> str:
    """The innermost of the user's frames, as Python prints them, or nothing. Secrets are not yet masked.

    Frames of Quoral, Python and installed libraries are left out. A user's code may be installed too, so the
    package of the first frame that Quoral called counts as theirs.
    """
    ours, installed = _folders()
    frames: list[traceback.FrameSummary] = []
    first_package = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        file = frame.f_code.co_filename
        is_installed = file.startswith(installed)
        if file.startswith(ours[0]) or (file.startswith(ours) and not is_installed):
            continue
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        first_package = first_package or package
        if not is_installed or (package == first_package and package not in _CALLED_BY_QUORAL):
            frames.append(traceback.FrameSummary(file, line, frame.f_code.co_name, lookup_line=False))
    return "\n".join(map(_describe, frames[-MAX_FRAMES:]))


def _describe(frame: traceback.FrameSummary) -> str:
    source = frame.line or ""
    place = f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}'
    return f"{place}\n    {source}" if 0 < len(source) <= _MAX_LINE_CHARS else place


@cache
def _folders() -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Where Quoral (first) and Python's own modules are, and where packages are installed."""
    ours = f"{Path(__file__).parents[1]}{os.sep}", sysconfig.get_path("stdlib") + os.sep, "<frozen "
    return ours, tuple(folder + os.sep for folder in _package_folders())


def _package_folders() -> list[str]:
    """On Windows, `getsitepackages` also lists the environment's root."""
    return [folder for folder in (*site.getsitepackages(), site.getusersitepackages()) if folder.endswith("-packages")]
