"""A user's function, together with what its annotations need in order to be read later."""

import inspect
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import FrameType, SimpleNamespace
from typing import Any, get_type_hints

MISSING: Any = inspect.Parameter.empty


def is_annotation(given: object) -> bool:
    """Whether this is a type, and not a value or a type's name."""
    return (
        given is None or isinstance(given, type) or type(given).__module__ in ("types", "typing", "typing_extensions")
    )


def underlying(function: Callable[..., Any]) -> Any:
    """The plain function behind decorators, partials, bound methods and callable objects."""
    inner: Any = inspect.unwrap(function)
    if isinstance(inner, partial):
        return underlying(inner.func)
    if inspect.ismethod(inner):
        return underlying(inner.__func__)
    return inner if inspect.isroutine(inner) or inspect.isclass(inner) else inspect.unwrap(type(inner).__call__)


def fixed_keywords(function: Callable[..., Any]) -> set[str]:
    """The parameters that a partial has filled. Its signature still lists them, but they must not bind."""
    inner = inspect.unwrap(function, stop=lambda wrapper: isinstance(wrapper, partial))
    return {*inner.keywords, *fixed_keywords(inner.func)} if isinstance(inner, partial) else set()


def function_name(function: Callable[..., Any]) -> str:
    if isinstance(function, partial):
        return function_name(function.func)
    return getattr(function, "__name__", type(function).__name__)


def resolve(function: Callable[..., Any], written: Any, local_names: Mapping[str, Any]) -> Any:
    """One annotation of `function`, with its strings read. Raises whatever reading them raises."""
    if written is MISSING:
        return MISSING
    module = getattr(underlying(function), "__globals__", {})
    holder = SimpleNamespace(__annotations__={"hint": written})
    return get_type_hints(holder, module, dict(local_names), include_extras=True)["hint"]


def local_names(function: Callable[..., Any]) -> dict[str, Any]:
    """The variables of the enclosing calls that the function's string annotations mention.

    Python keeps no link from a string annotation to a class that is local to a function, so this must run
    while that function does. It keeps only the names that are mentioned.
    """
    inner = underlying(function)
    qualified_name: str = getattr(inner, "__qualname__", "")
    if "." not in qualified_name:
        return {}
    mentioned = set(re.findall(r"\w+", str(getattr(inner, "__annotations__", ""))))
    found: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe(1)
    while frame:
        is_same_module = frame.f_globals is getattr(inner, "__globals__", None)
        if is_same_module and qualified_name.startswith(f"{frame.f_code.co_qualname}."):
            variables = frame.f_locals
            found = {name: variables[name] for name in mentioned if name in variables} | found
        frame = frame.f_back
    return found
