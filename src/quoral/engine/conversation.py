"""The conversation that an execution begins with, and what it leaves to its thread.

A thread's exchanges are not copied into the journal. Only the first execution in the thread's queue can add to them, so
it finds the same ones whenever it is continued.
"""

from msgspec import Raw
from msgspec.structs import replace

from quoral.analysis.plan import Plan
from quoral.core.errors import StoreError
from quoral.engine.environment import Environment
from quoral.engine.frame import History, turns_since
from quoral.flow.agents import Agent
from quoral.journal.events import NOTHING, ExecutionStopped


async def is_behind_in_thread(env: Environment) -> bool:
    """Whether an earlier execution of its thread has yet to end."""
    if env.started.thread is None:
        return False
    await env.journal.flush()  # The write that creates or retries it puts it in the queue.
    try:
        return await env.services.store.thread_head(env.started.thread) != env.id
    except StoreError as error:
        raise env.journal.abort(error) from None


async def opening_history(env: Environment, plan: Plan) -> History:
    """What the caller gave, and then as much of the thread as any agent of `plan` reads."""
    history: History = None if env.started.history == NOTHING else (None, bytes(env.started.history))
    for exchange in env.started.exchanges if env.started.thread is None else await _read(env, env.started.thread, plan):
        history = history, bytes(exchange)
    return history


async def _read(env: Environment, thread: str, plan: Plan) -> list[Raw]:
    limits = [step.max_history for step in plan.model_steps if isinstance(step, Agent) and step.history]
    last = None if None in limits else max(filter(None, limits), default=0)
    try:
        return await env.services.store.read_thread(thread, last=last)
    except StoreError as error:
        raise env.journal.abort(error) from None


def with_exchanges(env: Environment, finish: ExecutionStopped, history: History, opening: History) -> ExecutionStopped:
    """`finish` with what the execution adds to its thread, if it has one."""
    if env.started.thread is None:
        return finish
    return replace(finish, history=tuple(map(Raw, turns_since(history, opening))))
