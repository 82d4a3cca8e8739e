"""The state that an execution begins with."""

from msgspec import Raw

from quoral.analysis.plan import Plan
from quoral.core.paths import ROOT
from quoral.engine.environment import Environment
from quoral.engine.state.state import State
from quoral.journal.events import StateSaved


def initial_state(env: Environment, plan: Plan) -> State | None:
    """Defaults that may differ each time, such as a generated id, are recorded, so that a replay has the same."""
    if plan.state is None:
        return None
    state = State.initial(plan.state)
    if (saved := env.replay.states.get(ROOT)) is not None:
        return state.apply(bytes(saved.state))
    if state.codec.traits.may_vary:
        env.journal.add(StateSaved(env.clock.time(), ROOT, Raw(state.as_patch())))
    return state
