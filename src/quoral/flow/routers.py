"""Routers that decide by code."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, overload

from quoral.flow.steps import CodeStep, P, R, Retry


class Router(CodeStep[P, R]):
    """A function that picks a route."""

    decorator = "router"


@overload
def router(function: Callable[P, R], /, *, name: str | None = None) -> Router[P, R]: ...
@overload
def router(
    *, name: str | None = None, timeout: timedelta | None = None, retry: Retry | None = None
) -> Callable[[Callable[P, R]], Router[P, R]]: ...
def router(
    function: Callable[P, R] | None = None,
    /,
    *,
    name: str | None = None,
    timeout: timedelta | None = None,
    retry: Retry | None = None,
) -> Any:
    """Make a router of a function that returns a route's name or a `Choice`. Its parameters bind by type."""
    decorate = partial(Router, name=name, timeout=timeout, retry=retry)
    return decorate if function is None else decorate(function)
