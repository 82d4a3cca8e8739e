"""Asks a pause's question at the prompt, field by field where the answer's type allows."""

import json
import os
import sys
from contextlib import closing
from typing import Any

from quoral.cli.output import json_text, local_time, say
from quoral.core.json_schema import Schema, choices_of, is_decimal, options_of
from quoral.results.export import pause_json
from quoral.results.pauses import Pause
from quoral.results.render.wording import one_line
from quoral.tables.cells import YES_OR_NO


async def ask(pause: Pause) -> Any:
    """Raises `EOFError` if the user leaves the question open."""
    expiry = "" if pause.expires_at is None else f", until {local_time(pause.expires_at)}"
    say(f"\n{pause.name} asks (Ctrl-D to answer later{expiry}):")
    say(pause.input if isinstance(pause.input, str) else json_text(pause_json(pause)["input"], indent=2))
    if pause.refusal is not None:
        say(refusal_of(pause))
    options = options_of(pause.schema)
    if len(options) > 1 or not options[0].get("properties"):
        return await _ask_value("answer", pause.schema, pause.schema, is_required=True)
    answer = {}
    for name, field in options[0]["properties"].items():
        value = await _ask_value(name, field, pause.schema, is_required=name in options[0].get("required", ()))
        if value is not ...:
            answer[name] = value
    return answer


def refusal_of(pause: Pause) -> str:
    """For a question that is asked again: the last answer, and why it did not count."""
    return f"the answer {one_line(json_text(pause.refused_answer))} was refused: {one_line(pause.refusal or '', 400)}"


def interpret(text: str, schema: Schema, root: Schema | None = None) -> Any:
    """What typed text means for `schema`: `y` for a boolean, words without quotes for a string, otherwise JSON."""
    options = options_of(schema, root)
    kinds = {option.get("type") for option in options}
    if "boolean" in kinds and text.lower() in YES_OR_NO:
        return YES_OR_NO[text.lower()]
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    is_text_only = "string" in kinds and kinds <= {"string", "null"}
    return text if is_text_only and not (isinstance(value, str) or (value is None and "null" in kinds)) else value


def hint(schema: Schema, root: Schema | None = None) -> str:
    """What to type for `schema`, in a few words."""
    options = options_of(schema, root)
    return " or ".join(_hint(one) for one in options if not (is_decimal(options) and one.get("type") == "string"))


async def _ask_value(name: str, schema: Schema, root: Schema, *, is_required: bool) -> Any:
    """Gives `...` for an optional field that was left empty."""
    while True:
        text = await read_line(one_line(f"{name} ({hint(schema, root)}{'' if is_required else '; optional'}):") + " ")
        if not text and not is_required:
            return ...
        value = interpret(text, schema, root)
        if text and any(_may_fit(value, option) for option in options_of(schema, root)):
            return value


def _may_fit(value: object, option: Schema) -> bool:
    """A quick check that catches typing mistakes. The whole answer is checked in full when it is submitted."""
    if choices := choices_of(option):
        return value in choices
    return not isinstance(value, str) or option.get("type", "string") == "string"


def _hint(option: Schema) -> str:
    if choices := choices_of(option):
        return "/".join(map(str, choices))
    if fields := option.get("properties"):
        return "{" + ", ".join(f'"{name}": …' for name in fields) + "}"
    names = {"boolean": "y/n", "string": "text", "integer": "whole number", "array": "JSON list"}
    kind = str(option.get("type", "JSON"))
    return str(option.get("format") or names.get(kind, kind))


async def read_line(prompt: str) -> str:
    """Reads in a daemon thread, which Ctrl-C need not wait for."""
    from quoral.engine.threads import Threads

    print(prompt, end="", file=sys.stderr, flush=True)
    with closing(Threads()) as threads:
        line: bytes = await threads.call(os.read, (sys.stdin.fileno(), 65536), {})
    if not line:
        say("")
        raise EOFError
    return line.decode(errors="replace").strip()
