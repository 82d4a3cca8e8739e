from __future__ import annotations

from functools import partial, wraps
from typing import Annotated

from pydantic import BaseModel

from quoral import Arbiter, Context, From, action, on_answer, start
from tests.support.flows import Doc, execute


def logged(function):
    @wraps(function)
    async def wrapper(*args, **kwargs):
        return await function(*args, **kwargs)

    return wrapper


def local_flow():
    class Count(BaseModel):
        value: int

    @action
    @logged
    async def count(doc: Doc, context: Context[None, None]) -> Count:
        return Count(value=len(doc.text) + context.step.copy_number)

    class Positive(Arbiter):
        @on_answer(count)
        def from_count(self, answer: Count) -> bool:
            return answer.value > 0

    def is_enough(latest: Annotated[Count, From(count)]) -> bool:
        return latest.value > 3

    def scale(factor: int, latest: Count) -> int:
        return factor * latest.value

    class Spell:
        def __call__(self, number: int) -> str:
            return str(number)

    path = start(Doc).parallel(count).accepted_by(Positive).join_quorum(min=1)
    return path.loop(count, until=is_enough, max_iterations=2).to(action(partial(scale, 10))).to(action(Spell()))


async def test_string_annotations_may_name_types_and_steps_local_to_a_function_that_has_returned():
    assert (await execute(local_flow().finish(str))).output == "40"
