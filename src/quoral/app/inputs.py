"""Checks what callers pass in: inputs, ids and budgets."""

from typing import Any

from quoral.analysis.workflow import Workflow
from quoral.core.checks import check_identifier
from quoral.core.encoding.codec import Codec, CodecError, Validated
from quoral.core.encoding.given import digest_json
from quoral.core.errors import InputError, UsageError
from quoral.core.money import Budget


def parse_input(workflow: Workflow[Any, Any], text: str | bytes) -> Any:
    """JSON from outside as an input of `workflow`. It must fit exactly one of the starts.

    The result is only for passing to `App.execute` and its like, which then run no validator a second time.
    """
    fitting: list[tuple[Codec, Any]] = []
    problems = []
    for start in workflow.plan.starts:
        try:
            fitting.append((start.output.codec, start.output.codec.parse(text)))
        except CodecError as error:
            problems.append(str(error))
    if len(fitting) > 1:
        names = " and ".join(type(value).__name__ for _, value in fitting)
        raise InputError(f"the input fits more than one start of {workflow.name}: {names}")
    if not fitting:
        raise InputError(f"the input does not fit {workflow.name}: {'; or '.join(problems)}")
    codec, value = fitting[0]
    return Validated(value, (codec,), digest_json(text)) if codec.traits.may_vary else value


def check_id(execution_id: object, refusal: type[UsageError] = UsageError) -> None:
    check_identifier("an id", execution_id, refusal)


def check_budget(budget: object) -> None:
    if budget is not None and not isinstance(budget, Budget):
        raise TypeError(f"budget takes a Budget, such as Budget(usd=0.25), not {budget!r}")


def check_workflow(workflow: object) -> None:
    if not isinstance(workflow, Workflow):
        raise TypeError(f'expected a Workflow, such as Workflow("name", start(...)...), not {workflow!r}')
