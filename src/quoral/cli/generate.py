"""`quoral generate arbiter`: a typed code arbiter with one method for each branch of a launch.

The file names steps by name and imports their types for the type checker only, so the module that
defines them can import it in turn.
"""

import json
import re
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from quoral.analysis.analysis_pass import Keys
from quoral.analysis.annotations import canonical, classes_in
from quoral.analysis.arbiters import method_name, snake_case
from quoral.analysis.workflow import Workflow
from quoral.cli.loading import load_workflow, split_target
from quoral.cli.output import say
from quoral.core.encoding.codec import type_name
from quoral.core.errors import UsageError

_FILE = '''"""Decides which answers count. Return True, False or Reject("why")."""

from __future__ import annotations

{typing}from quoral import Arbiter, Reject, on_answer
{imports}

class {title}(Arbiter):
    name = "{name}"
{methods}'''

_METHOD = """
    @on_answer({step})
    def {method}(self, answer: {answer}) -> bool | Reject:
        return True
"""


def arbiter(
    name: Annotated[str, typer.Argument(help="Such as in-range.", show_default=False)],
    workflow: Annotated[str, typer.Option("--workflow", metavar="FILE[:WORKFLOW]", help="The flow with the launch.")],
    agent: Annotated[
        str | None, typer.Option(metavar="NAME", help="A branch of the launch, if there are several.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: arbiters/NAME.py beside the workflow.")
    ] = None,
) -> None:
    """Write an arbiter for a launch. It never overwrites a file."""
    stem = snake_case(name).removesuffix("_arbiter")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,99}", name):
        raise UsageError(f"an arbiter's name is a letter and then letters, digits, - or _, not {name!r}")
    title = stem.title().replace("_", "") + "Arbiter"
    source = _source(title, stem.replace("_", "-") + "-arbiter", _pick_launch(load_workflow(workflow), agent))
    file = output or split_target(workflow)[0].parent / "arbiters" / f"{stem}.py"
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as opened:
            opened.write(source)
    except OSError as error:
        reason = "it exists already" if file.exists() else error.strerror
        raise UsageError(f"{file} was not written: {reason}") from None
    say(f"Wrote {file}. Import {title}, and put .accepted_by({title}) between the launch and its join.")


def _pick_launch(workflow: Workflow[Any, Any], agent: str | None) -> dict[str, Any]:
    launches = {tuple(answers): answers for answers in workflow.analysis.launches}
    if not launches:
        raise UsageError(f"{workflow.name} has no launch in which every branch gives one answer")
    fitting = [answers for names, answers in launches.items() if agent is None or agent in names]
    if len(fitting) != 1:
        listed = "; ".join(", ".join(names) for names in launches)
        raise UsageError(f"pass --agent with a branch that only one launch has. The launches are: {listed}")
    return fitting[0]


def _source(title: str, name: str, answers: dict[str, Any]) -> str:
    annotations = {step: _writable(canonical(answer)) for step, answer in answers.items()}
    classes = {one for annotation in annotations.values() for one in classes_in(annotation)}
    modules: dict[str, list[str]] = {}
    for one in sorted(classes, key=lambda one: (one.__module__, one.__name__)):
        if one.__module__ != "builtins":
            modules.setdefault(one.__module__, []).append(one.__name__)
    from_typing = ["TYPE_CHECKING"] * bool(modules.keys() - {"typing"}) + modules.pop("typing", [])
    imports = "".join(f"    from {module} import {', '.join(names)}\n" for module, names in modules.items())
    keys = Keys()
    methods = (
        _METHOD.format(
            step=json.dumps(step, ensure_ascii=False),
            method=keys.unique(method_name(step)).replace("#", "_"),
            answer=type_name(annotation),
        )
        for step, annotation in annotations.items()
    )
    return _FILE.format(
        typing=f"from typing import {', '.join(from_typing)}\n\n" if from_typing else "",
        imports=imports and f"\nif TYPE_CHECKING:\n{imports}",
        title=title,
        name=name,
        methods="".join(methods),
    )


def _writable(annotation: Any) -> Any:
    """`annotation`, or `object` if it mentions something that cannot be imported by its name."""
    parts = [annotation]
    for part in parts:
        if get_origin(part) is Literal:
            if not all(type(value) in (str, int, bool, NoneType) for value in get_args(part)):
                return object
        else:
            parts += get_args(part)
    names = (getattr(one, "__qualname__", one.__name__) for one in classes_in(annotation))
    return annotation if all(name.isidentifier() for name in names) else object


COMMANDS = {"arbiter": arbiter}
