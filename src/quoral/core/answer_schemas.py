"""The schema that is stored with a question, by which a process without the code checks an answer."""

from datetime import date, datetime, time
from decimal import Decimal
from functools import lru_cache
from types import NoneType
from typing import Any, Literal, get_origin
from uuid import UUID

from pydantic.json_schema import GenerateJsonSchema
from pydantic_core.core_schema import DecimalSchema

from quoral.core.encoding.codec import Codec
from quoral.core.json_schema import Schema

CHECKED_FORMATS: dict[str, Any] = {"decimal": Decimal, "date": date, "date-time": datetime, "time": time, "uuid": UUID}
"""The type that text of each format must parse as."""


class _MarksDecimals(GenerateJsonSchema):
    def decimal_schema(self, schema: DecimalSchema) -> Schema:
        made = super().decimal_schema(schema)
        for option in made.get("anyOf", [made]):
            if option.get("type") == "string":
                option["format"] = "decimal"
        return made


@lru_cache(maxsize=1024)
def answer_schema(answer: Codec) -> Schema:
    """The type's own schema, in which a `Decimal` differs from `float | str`."""
    return answer.whole.json_schema(schema_generator=_MarksDecimals)


def schema_says_all(answer: Codec) -> bool:
    """Whether every answer that passes the stored schema is valid."""
    return all(each in (bool, str, int, float, NoneType) or get_origin(each) is Literal for each in answer.variants)
