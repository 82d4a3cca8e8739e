"""How a value becomes the start of an execution."""

from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from quoral.analysis.plan import Plan
from quoral.core.encoding.codec import Codec, CodecError, Validated, codec_for
from quoral.core.encoding.given import digest_given, is_same_input, undecidable_fields
from quoral.engine.services import Services
from quoral.engine.variants import variant_names
from quoral.journal.events import ExecutionStarted, Link, Terms
from quoral.journal.keys import keys_below


def input_codec(plan: Plan) -> Codec:
    """The union of the types that `plan` starts from."""
    annotation = plan.starts[0].output.codec.annotation
    for start in plan.starts[1:]:
        annotation |= start.output.codec.annotation
    return codec_for(annotation)


def pick_start(plan: Plan, value: Any) -> tuple[int, int, bytes, Any]:
    """The path that the type of `value` picks, then `value` as `Codec.encode` gives it. Raises `CodecError`."""
    if len(plan.starts) == 1:
        return 0, *_encode_input(plan.starts[0].output.codec, value)
    codecs = [start.output.codec for start in plan.starts]
    whole, value = value, value.value if type(value) is Validated else value
    fitting = [index for index, codec in enumerate(codecs) if whole is not value and codec in whole.codecs]
    fitting = fitting or [index for index, codec in enumerate(codecs) if type(value) in codec.variants]
    for strict in (True, False):
        fitting = fitting or [i for i, codec in enumerate(codecs) if codec.fits(value, strict=strict)]
    if len(fitting) != 1:
        names = ", ".join(codecs[index].name for index in fitting or range(len(codecs)))
        problem = "fits more than one of" if fitting else "is none of"
        raise CodecError(f"this {type(value).__name__} {problem} the types that start the workflow: {names}")
    return fitting[0], *_encode_input(codecs[fitting[0]], whole)


def _encode_input(codec: Codec, value: Any) -> tuple[int, bytes, Any]:
    if not codec.traits.may_vary:
        return codec.encode(value)
    return codec.encode(value, given=value.given or "" if type(value) is Validated else digest_given(codec, value))


def same_input(plan: Plan, stored: ExecutionStarted, wanted: ExecutionStarted) -> bool:
    """Whether the caller gave the same data both times, whatever the type then filled in."""
    if stored.flow == plan.digest and (stored.start, stored.variant) != (wanted.start, wanted.variant):
        return False
    if stored.variant_name != wanted.variant_name and stored.variant_name in variant_names(input_codec(plan)):
        return False
    codec = plan.starts[wanted.start].output.codec
    return is_same_input(codec, bytes(stored.input), bytes(wanted.input), wanted.variant)


def conflict_hint(plan: Plan, stored: ExecutionStarted, wanted: ExecutionStarted) -> str:
    """What to do about two inputs that `same_input` tells apart."""
    codec = plan.starts[wanted.start].output.codec
    if names := undecidable_fields(codec, bytes(stored.input), bytes(wanted.input), wanted.variant):
        return (
            f"only {', '.join(names)} differs, and a dataclass instance does not record whether that was given or "
            "generated. Pass a dict or a Pydantic model, or use another id"
        )
    return "use another id"


def model_version(services: Services, plan: Plan) -> str:
    return services.models.version(plan.model_steps) if plan.model_steps else ""


def new_start(
    services: Services,
    plan: Plan,
    start: int,
    data: Raw,
    variant: int,
    terms: Terms,
    *,
    ancestors: tuple[Link, ...] = (),
    map_id: str | None = None,
) -> ExecutionStarted:
    if terms.kept_keys:
        terms = replace(terms, kept_keys=keys_below(terms.kept_keys, ancestors))
    return ExecutionStarted(
        services.clock.time(),
        workflow=plan.name,
        flow=plan.digest,
        start=start,
        input=data,
        variant=variant,
        variant_name=variant_names(plan.starts[start].output.codec)[variant],
        version=plan.version,
        prompt_version=plan.prompt_version,
        model_version=model_version(services, plan),
        settings_versions=services.models.settings_versions(plan) if plan.model_steps else {},
        terms=terms,
        ancestors=ancestors,
        map_id=map_id,
        guarded_tools=plan.guarded_tools,
    )
