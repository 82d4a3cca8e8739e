"""Finds the actions whose result may be refused, since its validators have run on their arguments."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pydantic import PydanticUserError

from quoral.analysis.annotations import Need
from quoral.core.encoding.codec import codec_for

KEPT_ADVICE = "if one converts or escapes, do that in the action, and declare the result without it"


def keeps_result(returns: Any, needs: Sequence[Need]) -> bool:
    """Whether the arguments pass all the validators that the result has outside a model."""
    with suppress(PydanticUserError, NameError, TypeError):  # A type without a schema is reported elsewhere.
        codec = codec_for(returns)
        if codec.traits.bare_validators:
            return codec.shares_validators([codec_for(need.declared) for need in needs])
    return False
