"""Arguments and options that several commands share."""

from enum import StrEnum
from typing import Annotated

import typer

from quoral.core.periods import Period


class PeriodChoice(StrEnum):
    DAY = "day"
    WEEK = "week"
    MONTH = "month"

    @property
    def period(self) -> Period:
        return self.value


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
BudgetKeyOption = Annotated[
    str | None, typer.Option("--budget-key", metavar="KEY", help="Share the budget with every run that names this key.")
]
BudgetPerOption = Annotated[
    PeriodChoice | None, typer.Option("--budget-per", help="With --budget-key: when the budget renews, in UTC.")
]
TagsOption = Annotated[
    list[str] | None, typer.Option("--tag", metavar="NAME=VALUE", help="Tag what is run. It can be repeated.")
]
TagFilterOption = Annotated[
    list[str] | None, typer.Option("--tag", metavar="NAME=VALUE", help="Only those with this tag. It can be repeated.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
