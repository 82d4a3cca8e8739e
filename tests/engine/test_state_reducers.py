"""Under `|`, the last branch that wrote a key decides it, whatever value it wrote."""

import operator
from typing import Annotated, Any

import pytest
from pydantic import BaseModel

from quoral import Reducer
from quoral.engine.state.state import State


class Flags(BaseModel):
    flags: Annotated[dict[Any, Any], Reducer(operator.or_)] = {"ok": False, 7: {"deep": 0}}


def assign(key, value):
    return lambda state: state.flags.update({key: value})


def unite(key, value):
    return lambda state: setattr(state, "flags", state.flags | {key: value})


def rebuild(key, value):
    return lambda state: setattr(state, "flags", {**state.flags, key: value})


def merged(*branches):
    """The flags after a join of `branches`, each a list of steps."""
    launch, ends = State.initial(Flags), []
    for number, steps in enumerate(branches):
        state = launch.fork()
        for step in steps:
            draft = state.open()
            step(draft.value)
            state = state.apply(patch) if (patch := draft.changes()) else state
        ends.append((f"branch {number}", state))
    return launch.merge(ends).open().value.flags


@pytest.mark.parametrize("write", [assign, unite])
@pytest.mark.parametrize(("key", "old"), Flags().flags.items())
def test_a_write_of_the_value_at_the_launch_counts(write, key, old):
    assert merged([write(key, True)], [write(key, old)]) == Flags().flags
    assert merged([write(key, old)], [write(key, True)])[key] is True


def test_an_update_assigns_every_key_that_it_is_given():
    assert merged([assign("ok", True)], [lambda state: state.flags.update({**state.flags, "new": 1})])["ok"] is False


@pytest.mark.parametrize("write", [assign, unite, rebuild])
def test_a_key_that_a_branch_changed_and_put_back_counts(write):
    assert merged([write("ok", True)], [write("ok", None), write("ok", False)])["ok"] is False


@pytest.mark.parametrize("write", [assign, unite, rebuild])
def test_a_key_that_a_branch_only_carried_along_does_not_count(write):
    assert merged([write("ok", True)], [write("new", 1)]) == {"ok": True, 7: {"deep": 0}, "new": 1}
