"""Users' hooks and tools, with the `Context` given to those that ask for it."""

import inspect
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Annotated, Any, cast

from pydantic import ConfigDict, Field, TypeAdapter, with_config
from pydantic.fields import FieldInfo
from typing_extensions import TypedDict

from quoral.analysis.annotations import Need, named_parameters, parameter_need
from quoral.core.encoding.codec import Codec, codec_for
from quoral.core.runtime import StepRuntime
from quoral.flow.functions import MISSING, fixed_keywords, resolve


class UserFunction:
    """A function whose parameters, apart from the `Context`, the caller supplies. Raises `TypeError` if invalid."""

    def __init__(self, function: Callable[..., Any], local_names: Mapping[str, Any]) -> None:
        self._function = function
        self._signature = inspect.signature(function)
        fixed = fixed_keywords(function)
        self._all = [one for one in named_parameters(function, self._signature) if one.name not in fixed]
        self._needs: dict[str, Need] = {}
        self._unresolved: dict[str, str] = {}
        """Why an annotation cannot be read, which matters only where its type does."""
        for parameter in self._all:
            try:
                if need := parameter_need(function, parameter, local_names):
                    self._needs[parameter.name] = need
            except Exception as error:
                self._unresolved[parameter.name] = str(error)
        self._contexts = {name for name, need in self._needs.items() if need.form == "context"}
        self.parameters = [parameter for parameter in self._all if parameter.name not in self._contexts]

    async def call(self, runtime: StepRuntime, values: dict[str, Any]) -> Any:
        args, kwargs = [], {}
        for parameter in self._all:
            value = runtime if parameter.name in self._contexts else values.get(parameter.name, parameter.default)
            if parameter.kind is parameter.POSITIONAL_ONLY:
                args.append(value)
            else:
                kwargs[parameter.name] = value
        return await runtime.run(self._function, *args, **kwargs)

    def _check_resolved(self, parameter: inspect.Parameter, owner: str) -> None:
        if (problem := self._unresolved.get(parameter.name)) is not None:
            raise TypeError(
                f"the annotation of the parameter {parameter.name!r} of {owner} cannot be read: {problem}. "
                "Define or import the type before the function, and not only under TYPE_CHECKING"
            )


class Hook(UserFunction):
    """A function of one value."""

    def __init__(self, option: str, function: Callable[..., Any], local_names: Mapping[str, Any]) -> None:
        super().__init__(function, local_names)
        required = [other for other in self.parameters[1:] if other.default is other.empty]
        for other in required:
            self._check_resolved(other, option)
        if required or not self.parameters:
            raise TypeError(f"{option} must take one value, and may also take a parameter annotated Context")

    async def __call__(self, runtime: StepRuntime, value: object) -> Any:
        return await self.call(runtime, {self.parameters[0].name: value})


class TypedFunction(UserFunction):
    """A function whose arguments a model writes as one JSON object."""

    def __init__(self, name: str, function: Callable[..., Any], local_names: Mapping[str, Any]) -> None:
        super().__init__(function, local_names)
        fields: dict[str, Any] = {}
        for parameter in self.parameters:
            self._check_resolved(parameter, f"the tool {name!r}")
            if parameter.name not in self._needs:
                raise TypeError(f"the parameter {parameter.name!r} of the tool {name!r} needs a type annotation")
            hint, default = self._needs[parameter.name].declared, parameter.default
            if default is not parameter.empty:
                hint = Annotated[hint, default if isinstance(default, FieldInfo) else Field(default=default)]
            fields[parameter.name] = hint
        arguments = cast(Any, TypedDict)(name, fields)
        adapter: TypeAdapter[dict[str, Any]] = TypeAdapter(with_config(ConfigDict(extra="forbid"))(arguments))
        self.schema, self.read = adapter.json_schema(), adapter.validate_json
        self.returns = _codec_of_result(function, self._signature.return_annotation, local_names)
        self._converted: dict[str, Codec] = {}
        """The parameters' types, if their validators include all those of the result."""
        if self.returns is not None and self.returns.traits.bare_validators:
            codecs = {name: codec_for(self._needs[name].declared) for name in fields}
            self._converted = codecs if self.returns.shares_validators(list(codecs.values())) else {}

    def sources_in(self, arguments: Mapping[str, Any]) -> list[tuple[Codec, Any]]:
        """Copies of the arguments for `Codec.derived`, or none if the result's validators have not run on them."""
        return [(codec, deepcopy(arguments[name])) for name, codec in self._converted.items() if name in arguments]


def _codec_of_result(function: Callable[..., Any], written: Any, local_names: Mapping[str, Any]) -> Codec | None:
    """`None` if the annotation does not tell how to write the result. A model can do without it."""
    try:
        returns = resolve(function, written, local_names)
        return None if returns in (MISSING, Any, object) else codec_for(returns)
    except Exception:
        return None
