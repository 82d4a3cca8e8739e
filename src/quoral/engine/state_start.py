"""The state that an execution begins with."""

from msgspec import Raw

from quoral.engine.session import Session
from quoral.engine.state import State
from quoral.journal.events import StateSaved


def initial_state(session: Session) -> State | None:
    """Defaults that may differ each time, such as a generated id, are recorded, so that a replay has the same."""
    if session.plan.state is None:
        return None
    state = State.initial(session.plan.state)
    if (saved := session.records.states.get("")) is not None:
        return state.apply(bytes(saved.state))
    if state.codec.traits.may_vary:
        session.log.add(StateSaved(session.clock.time(), "", Raw(state.as_patch())))
    return state
