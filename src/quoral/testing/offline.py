"""What the test kit's runners share: no model unless one is given, and a form for tests that are not async."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import update_wrapper
from inspect import getdoc
from typing import Any, ParamSpec, TypeVar

from quoral.core.errors import UsageError
from quoral.testing.script import ScriptedModel

P = ParamSpec("P")
T = TypeVar("T")


def model_or_empty_script(model: Any) -> Any:
    """An empty script in place of no model, so that neither `QUORAL_MODEL` nor a step's own model is ever called."""
    return ScriptedModel() if model is None else model


def blocking(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """`function` for a test that is not async."""

    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        __tracebackhide__ = True
        if asyncio._get_running_loop() is not None:
            raise UsageError(f"an event loop is already running here: use `await {function.__name__}(...)`")
        return asyncio.run(function(*args, **kwargs))

    update_wrapper(run, function)
    run.__name__ = run.__qualname__ = f"{function.__name__}_sync"
    run.__doc__ = f"Like `{function.__name__}`, on an event loop of its own.\n\n{getdoc(function)}"
    return run
