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
UsdOption = Annotated[str | None, typer.Option("--max-usd", metavar="AMOUNT", help="Budget in US dollars.")]
TokensOption = Annotated[int | None, typer.Option("--max-tokens", metavar="N", min=0, help="Budget in tokens.")]
CallsOption = Annotated[int | None, typer.Option("--max-calls", metavar="N", min=0, help="Budget in model calls.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
