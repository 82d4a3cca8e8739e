"""`quoral describe`: the flow, where each input comes from, and the models in use."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Annotated, Literal

import typer

from quoral.analysis.scope import Producer
from quoral.cli.describe.mermaid import mermaid
from quoral.cli.describe.outline import DescribedInput, Entry, FlowOutline, Part, outline_of, worst_case_text
from quoral.cli.loading import load_workflow
from quoral.cli.options import JsonOption, ModelOption, TargetArgument
from quoral.cli.output import print_json
from quoral.results.render.wording import plain

_HEADINGS = {"start": "start {}", "branch": "branch {}", "case": "case_of({})", "route": "route {}"}


def describe(
    target: TargetArgument,
    format: Annotated[Literal["text", "json", "mermaid"], typer.Option(help="How to print it.")] = "text",
    as_json: JsonOption = False,
    model: ModelOption = None,
) -> None:
    """Print a workflow's flow, each input's producers and the models in use."""
    outline = outline_of(load_workflow(target), model)
    if as_json or format == "json":
        print_json(outline)
    else:
        print(plain(mermaid(outline) if format == "mermaid" else "\n".join(_text(outline))))


def _text(outline: FlowOutline) -> Iterator[str]:
    yield f"{outline.name} (version {outline.version})"
    for start in outline.starts:
        yield from ("", *_part(start))
    if outline.models:
        yield from ("", "models")
        yield from _indented(f"{use}: {name or 'the default model'}" for use, name in outline.models.items())
        yield f"prompt version {outline.prompt_version}, model version {outline.model_version}"
    yield from ("", worst_case_text(outline.worst_case))


def _part(part: Part) -> Iterator[str]:
    lines = (line for entry in part.nodes for line in _entry(entry))
    is_plain_step = part.role == "branch" and len(part.nodes) == 1 and part.label.startswith(part.nodes[0].label)
    if part.role == "body":
        yield from lines
    elif is_plain_step and part.nodes[0].label:
        yield next(lines) + part.label.removeprefix(part.nodes[0].label)
        yield from lines
    else:
        yield _HEADINGS.get(part.role, "{}").format(part.label)
        yield from _indented(lines)


def _entry(entry: Entry) -> Iterator[str]:
    gives = f" -> {entry.output}" if entry.output and (entry.kind, entry.label) != ("finish", entry.output) else ""
    yield f"{entry.kind} {entry.label}".strip() + gives
    yield from _indented(map(_input, entry.inputs))
    yield from _indented(line for part in entry.paths if part.role == "branch" for line in _part(part))
    for either, revisions in zip_longest(entry.accepted_by, entry.revisions):
        arbiters = either[0] if len(either) == 1 else f"any_of({', '.join(either)})"
        yield f"accepted_by({arbiters}, revisions={revisions})" if revisions else f"accepted_by({arbiters})"
    if entry.join:
        yield entry.join
    yield from _indented(line for part in entry.paths if part.role != "branch" for line in _part(part))


def _input(given: DescribedInput) -> str:
    producers = ", ".join(map(_producer, given.producers)) or "nothing"
    return f"{given.name}: {given.type} <- {producers}" + " (optional)" * given.is_optional


def _producer(producer: Producer) -> str:
    if not producer.is_listed:
        return producer.name
    most = "" if producer.most == producer.least else f"-{producer.most or 'n'}"
    return f"{producer.name} x{producer.least}{most}"


def _indented(lines: Iterator[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)
