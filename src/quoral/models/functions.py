"""Users' hooks and tools, with the `Context` given to those that ask for it."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, cast, get_origin, get_type_hints

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config
from pydantic.fields import FieldInfo
from typing_extensions import TypedDict

from quoral.core.codec import explain
from quoral.core.context import Context
from quoral.core.runtime import StepRuntime
from quoral.models.forms import Misfit


class UserFunction:
    """A function whose parameters, apart from the `Context`, the caller supplies. Raises `TypeError` if unfit."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._hints = _hints(function)
        fixed = function.keywords if isinstance(function, partial) else ()
        self._all = [
            parameter
            for parameter in inspect.signature(function).parameters.values()
            if parameter.name not in fixed and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        self.parameters = [parameter for parameter in self._all if not self._is_context(parameter)]

    async def call(self, runtime: StepRuntime, values: dict[str, Any]) -> Any:
        args, kwargs = [], {}
        for parameter in self._all:
            value = runtime if self._is_context(parameter) else values.get(parameter.name, parameter.default)
            if parameter.kind is parameter.POSITIONAL_ONLY:
                args.append(value)
            else:
                kwargs[parameter.name] = value
        return await runtime.run(self._function, *args, **kwargs)

    def _is_context(self, parameter: inspect.Parameter) -> bool:
        hint = self._hints.get(parameter.name)
        return (get_origin(hint) or hint) is Context


class Hook(UserFunction):
    """A function of one value."""

    def __init__(self, option: str, function: Callable[..., Any]) -> None:
        super().__init__(function)
        if not self.parameters or any(other.default is other.empty for other in self.parameters[1:]):
            raise TypeError(f"{option} must take one value, and may also take a parameter annotated Context")

    async def __call__(self, runtime: StepRuntime, value: object) -> Any:
        return await self.call(runtime, {self.parameters[0].name: value})


class TypedFunction(UserFunction):
    """A function whose arguments a model writes as one JSON object."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        super().__init__(function)
        fields: dict[str, Any] = {}
        for parameter in self.parameters:
            if parameter.name not in self._hints:
                raise TypeError(f"the parameter {parameter.name!r} of the tool {name!r} needs a type annotation")
            hint, default = self._hints[parameter.name], parameter.default
            if default is not parameter.empty:
                hint = Annotated[hint, default if isinstance(default, FieldInfo) else Field(default=default)]
            fields[parameter.name] = hint
        arguments = cast(Any, TypedDict)(name, fields)
        self._adapter: TypeAdapter[dict[str, Any]] = TypeAdapter(with_config(ConfigDict(extra="forbid"))(arguments))
        self.schema = self._adapter.json_schema()

    def read(self, arguments: str) -> dict[str, Any]:
        try:
            return self._adapter.validate_json(arguments)
        except ValidationError as error:
            raise Misfit(explain(error)) from None


def _hints(function: Callable[..., Any]) -> dict[str, Any]:
    while isinstance(function, partial):
        function = function.func
    function = inspect.unwrap(function)
    annotated = function if inspect.isroutine(function) or inspect.isclass(function) else type(function).__call__
    try:
        return get_type_hints(annotated, include_extras=True)
    except NameError as error:
        raise TypeError(f"an annotation of {function!r} cannot be resolved: {error}") from None
