"""Finds the actions whose result its own validators may not change."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pydantic import PydanticUserError

from quoral.analysis.annotations import Need
from quoral.core.encoding.codec import codec_for

KEPT_ADVICE = "only an idempotent one does; if one that converts or escapes should too, call it in the action"


def keeps_result(returns: Any, needs: Sequence[Need]) -> bool:
    """Whether the arguments pass all the validators that the result has outside a model."""
    with suppress(PydanticUserError, NameError, TypeError):  # A type without a schema is reported elsewhere.
        codec = codec_for(returns)
        if codec.traits.bare_validators:
            return codec.shares_validators([codec_for(need.declared) for need in needs])
    return False
