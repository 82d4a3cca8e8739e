"""Makes a new execution from the part of an old one that comes before a step."""

from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from typing import cast

from msgspec import Struct
from msgspec.structs import replace

from quoral.analysis.plan import Plan
from quoral.app.admission import check_keyed_budgets
from quoral.app.budget_terms import Limits, limits_of, with_limits
from quoral.app.copies import read_flows, write_journals
from quoral.app.host import OpenApp
from quoral.app.opening import RunRequest, describe_start
from quoral.app.reading import read_tree
from quoral.core.errors import ExecutionConflictError, FlowChangedError, NotFoundError, UsageError
from quoral.core.paths import ROOT, below
from quoral.dispatch.fitting import find_mismatch, require_fit, stored_input
from quoral.engine.fit.moves import move_tree
from quoral.journal.events import Event, ExecutionStarted, ForkOrigin, Terms
from quoral.journal.forks import ForkedTree
from quoral.journal.index import map_pool
from quoral.journal.replay import ReplayState
from quoral.stores.contract import ExecutionExistsError, Store, StoredFlow
from quoral.stores.memory.store import MemoryStore
from quoral.stores.threads import with_thread_inlined


class Fork(Struct, frozen=True):
    """A fork that has been checked, and is not stored yet."""

    origin: ForkOrigin
    journals: Mapping[str, list[Event]]
    flows: Mapping[str, StoredFlow]


async def store_fork(host: OpenApp, request: RunRequest, from_step: str) -> ForkOrigin:
    """Store the fork of `request.reuse`, unless the same call has done so before."""
    while (origin := await _stored_origin(host.store, request, from_step)) is None:
        fork = await prepare_fork(host, request, from_step)
        await check_keyed_budgets(host.store, cast(ExecutionStarted, fork.journals[request.id][0]))
        with suppress(ExecutionExistsError):
            left = await host.store.read_many(fork.journals.keys() - {request.id})  # By a crash of an older release.
            await write_journals(
                host.store, {id: each for id, each in fork.journals.items() if id not in left}, fork.flows
            )
            return fork.origin
    return origin


async def prepare_fork(host: OpenApp, request: RunRequest, from_step: str) -> Fork:
    """It only reads. Raises what `App.fork` does."""
    store, plan, source_id = host.store, request.plan, request.reuse
    assert source_id is not None
    if not isinstance(from_step, str):
        raise TypeError(f"from_step takes a step's name or path, not {from_step!r}")
    events = await store.read(source_id)
    old = _check_source(store, source_id, events, plan)
    sources = await read_tree(store, source_id, events)
    tree = ForkedTree(sources, source_id, from_step)
    tree.check_effects()
    origin = ForkOrigin(source_id, from_step, tree.repeated_actions())
    started = replace(
        await with_thread_inlined(store, source_id, old),
        at=host.services.clock.time(),
        terms=_terms_of(request, source_id, old, ReplayState(events).terms),
        origin=origin,
        map_id=None,
    )
    journals = tree.copy(request.id, started)
    flows = await read_flows(store, journals.values()) | {plan.digest: StoredFlow(plan.digest, plan.shape)}
    kept = journals[request.id]
    if len(kept) == 1:  # Only the input is kept, so even another version will do.
        new = describe_start(host.services, replace(request, input=await stored_input(store, source_id, plan, old)))
        carried = {name: getattr(started, name) for name in ("terms", "origin", "tags", "history", "exchanges")}
        return Fork(origin, {request.id: [replace(new, **carried)]}, flows)
    if (problem := await _find_mismatch(plan, journals, flows, kept)) is not None:
        raise FlowChangedError(
            f"cannot fork {source_id!r} from {from_step}, because {plan.name} has changed in the part that would be "
            f"kept: {problem}. Fork it from an earlier step"
        )
    move_tree(plan, request.id, journals, flows, started.at)
    return Fork(origin, journals, flows)


def _check_source(store: Store, id: str, events: list[Event], plan: Plan) -> ExecutionStarted:
    if not events:
        raise NotFoundError(f"no execution has the id {id!r} in {store.address}")
    started = events[0]
    assert isinstance(started, ExecutionStarted)
    if started.ancestors:
        root_id = started.ancestors[0].execution_id
        path = reduce(below, (link.path for link in started.ancestors), ROOT)
        raise UsageError(f"{id} is a child; fork its root, {root_id}, from {below(path, 'STEP')}")
    if started.workflow != plan.name:
        raise ExecutionConflictError(f"execution {id!r} is a run of {started.workflow}, not of {plan.name}")
    return started


async def _stored_origin(store: Store, request: RunRequest, from_step: str) -> ForkOrigin | None:
    if not (events := await store.read(request.id)):
        return None
    assert isinstance(events[0], ExecutionStarted)
    origin = events[0].origin
    is_same = origin is not None and (origin.execution_id, origin.from_step) == (request.reuse, from_step)
    if not is_same or events[0].workflow != request.plan.name:
        raise ExecutionConflictError(f"execution {request.id!r} exists, and is not this fork; use another id")
    if not ReplayState(events).has_ended:
        await require_fit(store, request.id, request.plan, events)
    return origin


async def _find_mismatch(
    plan: Plan, journals: Mapping[str, list[Event]], flows: Mapping[str, StoredFlow], root: list[Event]
) -> str | None:
    """The test of fit reads children from a store, and the real one must get nothing that is refused."""
    scratch = MemoryStore()
    await scratch.open()
    try:
        await write_journals(scratch, journals, flows)
        return await find_mismatch(scratch, plan, root, may_drop=True)
    finally:
        await scratch.close()


def _terms_of(request: RunRequest, source_id: str, source: ExecutionStarted, stored: Terms) -> Terms:
    """A budget that a caller named for the original applies afresh, unless the fork is given one of its kind."""
    terms, own = request.terms(), {source_id, map_pool(source.map_id or "")}

    def choose(is_keyed: bool) -> Limits:
        old, new = limits_of(stored, is_keyed=is_keyed), limits_of(terms, is_keyed=is_keyed)
        if new.is_given or not old.is_given:
            return new
        if is_keyed:
            return old
        limits = {request.id if each.pool in own else each.pool: each for each in old.each}
        return Limits(tuple(replace(limit, pool=pool) for pool, limit in limits.items()), is_given=True)

    return with_limits(terms, choose)
