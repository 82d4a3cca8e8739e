"""`quoral check`: every problem in a flow, and the most that it can call a model, before anything is spent."""

import asyncio
from typing import Annotated, Any

import typer
from msgspec import Struct
from msgspec.structs import asdict

from quoral.analysis.calls import WorstCase, worst_case
from quoral.analysis.unread import unread_questions
from quoral.analysis.workflow import Workflow
from quoral.cli.describe.outline import model_uses, worst_case_text
from quoral.cli.loading import load_workflows
from quoral.cli.options import JsonOption, ModelOption, TargetArgument
from quoral.cli.output import FAILED, print_json
from quoral.cli.stores import existing_store
from quoral.core.clock import Clock
from quoral.core.error_records import message_of
from quoral.core.errors import Diagnostic, FlowError, UsageError
from quoral.dispatch.catalog import Catalog
from quoral.dispatch.stranded import FitReport, check_unfinished
from quoral.models.service import Models
from quoral.results.render.wording import count_of, plain


class Checked(Struct):
    """What `check` reports for one workflow."""

    name: str
    worst_case: WorstCase
    models: dict[str, str | None]


def check(
    target: TargetArgument,
    as_json: JsonOption = False,
    style: Annotated[bool, typer.Option("--style", help="Also check the naming conventions.")] = False,
    models: Annotated[
        bool, typer.Option("--models", help="Also check that each model is known and has its key. Calls none.")
    ] = False,
    model: ModelOption = None,
    store: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Also list the unfinished executions there that this code would strand."),
    ] = None,
) -> None:
    """Check workflows, and print their worst case in model calls. Exits with 1 if there is a problem."""
    problems: list[Diagnostic] = []
    try:
        workflows = load_workflows(target)
    except FlowError as error:
        workflows, problems = [], list(error.diagnostics)
    catalog = Catalog(workflow.plan for workflow in workflows)
    warnings = [warning for plan in catalog.every() for warning in unread_questions(plan)]
    checked = []
    for workflow in workflows:
        problems += workflow.analysis.style if style else []
        names = asyncio.run(_check_models(workflow, model, problems)) if models else {}
        checked.append(Checked(workflow.name, worst_case(workflow.plan), names))
    found = asyncio.run(_check_store(store, catalog)) if store is not None and workflows else None
    is_ok = not problems and not (found and found.stranded)
    if as_json:
        report = {"ok": is_ok, "workflows": checked, "diagnostics": problems, "warnings": warnings}
        print_json(report | ({} if found is None else asdict(found)))
    else:
        _print(checked, problems, warnings, found)
    if not is_ok:
        raise typer.Exit(FAILED)


async def _check_store(address: str, catalog: Catalog) -> FitReport:
    async with existing_store(address) as store:
        return await check_unfinished(store, catalog)


async def _check_models(
    workflow: Workflow[Any, Any], default: str | None, problems: list[Diagnostic]
) -> dict[str, str | None]:
    """Adds to `problems`, and gives the model of each use."""
    models, uses, budget = Models(default, clock=Clock()), model_uses(workflow.plan), workflow.plan.budget
    for use, step in uses.items():
        try:
            models.check([step], has_money_budget=budget is not None and budget.usd is not None)
        except UsageError as error:
            problems.append(
                Diagnostic(
                    code="model.unusable",
                    message=message_of(error).rstrip("."),
                    fix="correct the model's name or its settings in the environment, or pass --model",
                    path=f"{workflow.name}/{use}",
                    file=step.location.file,
                    line=step.location.line,
                )
            )
    await models.aclose()
    return {use: models.name_of(step) for use, step in uses.items()}


def _print(
    checked: list[Checked], problems: list[Diagnostic], warnings: list[Diagnostic], found: FitReport | None
) -> None:
    lines = [*map(str, problems), *(f"warning: {warning}" for warning in warnings)]
    for summary in checked:
        lines.append(f"{summary.name}: {worst_case_text(summary.worst_case)}")
        lines += [f"  {use}: {name or 'no model'}" for use, name in summary.models.items()]
    stranded = [] if found is None else found.stranded
    if found is not None:
        lines += [f"stranded: {each.id} ({each.workflow}, {each.status}): {each.reason}" for each in stranded]
        lines += [
            f"not checked: {count_of(count, 'execution')} of {name}, which is not in the file"
            for name, count in found.others.items()
        ]
        lines.append(
            f"the code fits {found.fitting} of {count_of(found.fitting + len(stranded), 'unfinished execution')}"
        )
    verdict = count_of(len(problems) + len(stranded), "problem") if problems or stranded else "no problems"
    print(plain("\n".join([*lines, f"{verdict}, {count_of(len(warnings), 'warning')}" if warnings else verdict])))
