"""Chooses the version of a workflow whose type checks an answer."""

from typing import Any

from quoral.app.answers import answer_event
from quoral.core.errors import InputError
from quoral.dispatch.catalog import Catalog
from quoral.dispatch.fitting import find_mismatch, own_version
from quoral.engine.fit.fit import flow_of
from quoral.journal.events import PauseAnswered
from quoral.stores.contract import Store, StoredPause


async def checked_answer(store: Store, catalog: Catalog, pause: StoredPause, answer: Any, now: float) -> PauseAnswered:
    """The answer as the first version that fits the execution takes it. Raises `InputError` if none does.

    Without such a version, only the stored schema checks it.
    """
    own = own_version(catalog, await store.summary(pause.execution_id)) if pause.workflow in catalog else None
    refusals: list[InputError] = []
    if own is not None:
        try:
            return answer_event(pause, answer, own, now)
        except InputError as refusal:
            refusals.append(refusal)
    has_others = any(plan is not own for plan in catalog.versions(pause.workflow))
    events = await store.read(pause.execution_id) if has_others else []
    for plan in catalog.versions(pause.workflow, flow_of(events)) if events else ():
        if plan is not own and await find_mismatch(store, plan, events) is None:
            try:
                return answer_event(pause, answer, plan, now)
            except InputError as refusal:
                refusals.append(refusal)
    if refusals:
        raise refusals[0]
    return answer_event(pause, answer, None, now)
