"""Checks an answer to a pause, with the question's own type if its code is here and by its stored schema if not."""

from functools import partial
from typing import Any

from msgspec import Raw, Struct, json
from pydantic_core import PydanticSerializationError, to_json

from quoral.analysis.plan import Plan
from quoral.app.reading import question_in
from quoral.core.answer_schemas import CHECKED_FORMATS
from quoral.core.encoding.codec import MAX_VALUE_BYTES, CodecError, codec_for
from quoral.core.errors import InputError
from quoral.core.paths import step_name
from quoral.engine.variants import variant_names
from quoral.journal.events import PauseAnswered
from quoral.stores.contract import StoredPause


class MemberAnswer(Struct, frozen=True):
    """JSON data for one member of a union, which the data alone may not tell from another."""

    member: str
    data: Any


def answer_event(pause: StoredPause, answer: Any, plan: Plan | None, now: float) -> PauseAnswered:
    question = None if plan is None else question_in(plan, pause.name)
    try:
        if isinstance(answer, MemberAnswer):
            checked = Raw(_checked_json(answer.data, pause.schema))
            return PauseAnswered(now, pause.path, id=pause.id, answer=checked, variant_name=answer.member)
        if question is not None and pause.name == step_name(pause.path):
            variant, data, _ = question.output.codec.encode(answer)
            name = variant_names(question.output.codec)[variant]
            return PauseAnswered(now, pause.path, id=pause.id, answer=Raw(data), variant=variant, variant_name=name)
        return PauseAnswered(now, pause.path, id=pause.id, answer=Raw(_checked_json(answer, pause.schema)))
    except (CodecError, PydanticSerializationError) as error:
        raise InputError(f"the answer does not fit {pause.name}: {error}") from None


def _checked_json(answer: Any, schema: Raw) -> bytes:
    from jsonschema import Draft202012Validator, FormatChecker
    from jsonschema.exceptions import best_match
    from referencing import Registry

    data = to_json(answer, by_alias=True, inf_nan_mode="strings")
    if len(data) > MAX_VALUE_BYTES:
        raise CodecError(f"it takes {len(data):,} bytes, and the limit is {MAX_VALUE_BYTES:,}")
    formats = FormatChecker(())
    for name, kind in CHECKED_FORMATS.items():
        formats.checks(name, raises=CodecError)(partial(_parses, kind))
    # With an empty registry, a `$ref` in a stored schema can never fetch anything.
    validator = Draft202012Validator(json.decode(schema), registry=Registry(), format_checker=formats)
    problem = best_match(validator.iter_errors(json.decode(data)))
    if problem is not None:
        where = ".".join(map(str, problem.absolute_path))
        raise CodecError(f"{where}{': ' if where else ''}{problem.message[:300]}")
    return data


def _parses(kind: type, value: object) -> bool:
    return not isinstance(value, str) or codec_for(kind).parse(to_json(value)) is not None
