"""Arguments and options that several commands share."""

from typing import Annotated

import typer

TargetArgument = Annotated[
    str, typer.Argument(metavar="FILE[:WORKFLOW]", help="A Python file, and a workflow in it.", show_default=False)
]
StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store",
        metavar="ADDRESS",
        help="sqlite:///PATH, postgresql://... or memory. Default: QUORAL_STORE, else .quoral/quoral.db.",
    ),
]
ModelOption = Annotated[
    str | None,
    typer.Option("--model", metavar="PROVIDER:NAME", help="The model of the agents that name none themselves."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
