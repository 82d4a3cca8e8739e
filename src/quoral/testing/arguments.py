"""Binds a test's values to a step's parameters by type. Like the analyser, it never guesses."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from quoral.analysis.annotations import MISSING, Need, Parameter, union_of
from quoral.core.encoding.codec import type_name
from quoral.core.errors import UsageError
from quoral.core.values import Answer

_ANY_CLASS = ConfigDict(arbitrary_types_allowed=True)


class Values:
    """The values that a test gives one step. Each must be taken exactly once."""

    def __init__(self, step: str, values: Sequence[object], named: Mapping[str, object]) -> None:
        self._step = step
        self._values = values
        self._named = dict(named)
        self._taken_by: dict[int, Need] = {}

    def take(self, need: Need) -> Any:
        """The value for `need`, or `MISSING`."""
        fitting = [index for index, value in enumerate(self._values) if fits(value, need)]
        if not fitting:
            return MISSING
        how = "pass it by name, as in arguments={...}"
        if len(fitting) > 1:
            raise UsageError(f"{len(fitting)} values fit {need.label} of {self._step}; {how}")
        if (first := self._taken_by.setdefault(fitting[0], need)) is not need:
            raise UsageError(f"one value fits both {first.label} and {need.label} of {self._step}; {how}")
        return in_form(self._values[fitting[0]], need)

    def require(self, need: Need) -> Any:
        value = self.take(need)
        if value is MISSING and not need.is_optional:
            given = ", ".join(type(each).__name__ for each in self._values) or "nothing"
            raise UsageError(f"{need.label} of {self._step} requires {type_name(need.declared)}, and got {given}")
        return None if value is MISSING else value

    def bind(self, parameters: Sequence[Parameter], context: object) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = list[Any](), dict[str, Any]()
        for parameter in parameters:
            declaration, value = parameter.declaration, self._argument(parameter, context)
            if declaration.kind is declaration.KEYWORD_ONLY:
                kwargs[declaration.name] = value
            else:
                args.append(value)
        self.check_all_taken()
        return args, kwargs

    def check_all_taken(self) -> None:
        for name in self._named:
            raise UsageError(f"{self._step} has no parameter {name}")
        for index, value in enumerate(self._values):
            if index not in self._taken_by:
                raise UsageError(f"nothing in {self._step} takes this {type(value).__name__}")

    def _argument(self, parameter: Parameter, context: object) -> Any:
        name, default, need = parameter.declaration.name, parameter.declaration.default, parameter.need
        if name in self._named:
            value = self._named.pop(name)
            return value if need is None else in_form(value, need)
        if need is None:
            if default is MISSING:
                raise UsageError(f"parameter {name} of {self._step} has no annotation, and parameters bind by type")
            return default
        if need.form == "context":
            return context
        if default is MISSING:
            return self.require(need)
        value = self.take(need)
        return default if value is MISSING else value


def fits(value: object, need: Need) -> bool:
    if not need.variants:
        return False
    # In a tuple, since Pydantic takes no configuration for a bare model.
    holder: Any = tuple.__class_getitem__(union_of(need.variants))
    try:
        TypeAdapter(holder, config=_ANY_CLASS).validate_python((_each(value, _bare),), strict=True)
    except ValidationError:
        return False
    return True


def in_form(value: Any, need: Need) -> Any:
    """`value` with or without its provenance, as `need` asks."""
    if need.form == "value" or value is None:
        return _each(value, _bare)
    return _as_answer(value) if need.form == "answer" else _each(_bare(value), _as_answer)


def _each(value: Any, change: Callable[[Any], Any]) -> Any:
    return [change(item) for item in value] if type(value) is list else change(value)


def _bare(value: Any) -> Any:
    return value.value if isinstance(value, Answer) else value


def _as_answer(value: Any) -> Answer[Any]:
    return value if isinstance(value, Answer) else Answer(value, "start")
