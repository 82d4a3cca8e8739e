"""Writes an execution's tree as an export, and reads one back.

An export's `journals` show values as plain JSON. Where that is not what was stored, `exact` has the event's own text.
A large value that repeats an earlier one, as in a loop, is there as the store has it: see `journal.repeats`.
An event with private or excluded fields is there only on request, and without it the export cannot be read back.

`checksum` covers all that the file says, however it is spaced or sorted. `stored_checksum` covers the events' own text,
in which the order of keys matters.
"""

import json as stdlib_json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, cast

from msgspec import MsgspecError, Raw, Struct, json
from msgspec.structs import replace

from quoral.analysis.shape import digest_of
from quoral.app.copies import read_flows, write_journals
from quoral.app.inputs import check_id
from quoral.app.reading import read_result
from quoral.core.encoding.stored import HIDDEN, has_hidden
from quoral.core.errors import ExecutionConflictError, InputError, UsageError
from quoral.journal import events as ev
from quoral.journal.format import FORMAT_VERSION
from quoral.journal.repeats import large_values, restore, shortened
from quoral.journal.replay import ReplayState
from quoral.results.export import archive_json, result_json
from quoral.results.result import Result
from quoral.stores.contract import Store, StoredFlow
from quoral.stores.threads import with_thread_inlined
from quoral.tables.files import file_errors


class Export(Struct, frozen=True):
    """A tree that stands alone: its root is in no batch or thread, and has no parent."""

    id: str
    journals: dict[str, list[ev.Event]]
    """The root first."""
    flows: dict[str, StoredFlow]


class _ExportHeader(Struct):
    format: int
    journals: Raw


class _ExportDocument(Struct):
    id: str
    format: int
    journals: dict[str, list[Raw]]
    exact: dict[str, dict[int, str]] = {}
    flows: dict[str, str] = {}
    omits_private: bool = False
    stored_checksum: str = ""
    checksum: str = ""


async def export_json(store: Store, execution_id: str, *, with_private: bool = False) -> dict[str, Any]:
    """The result, and all that `read_export` needs. Raises `NotFoundError`."""
    result = await read_result(store, execution_id)
    started, *rest = result.shared_events
    inlined = await with_thread_inlined(store, execution_id, cast(ev.ExecutionStarted, started))
    journals = {each.id: each.shared_events for each in result.tree} | {execution_id: [inlined, *rest]}
    document = archive_json(Result(execution_id, journals, status=result.status))
    document["thread"] = result.thread
    stored = {id: list(map(json.encode, shortened(events, 0, events))) for id, events in journals.items()}
    exact: dict[str, dict[int, str]] = {}
    for id, events in document["journals"].items():
        for position, (shown, data) in enumerate(zip(events, stored[id], strict=True)):
            if _compact(json.encode(shown)) != data:
                exact.setdefault(id, {})[position] = data.decode()
    flows = {digest: flow.shape.decode() for digest, flow in (await read_flows(store, journals.values())).items()}
    texts = (text.encode() for events in exact.values() for text in events.values())
    repeated = (value for events in journals.values() for event in events for _, value in large_values(event))
    document["omits_private"] = not with_private and (any(map(HIDDEN.search, texts)) or any(map(has_hidden, repeated)))
    if not document["omits_private"]:  # Even a digest would let a short secret be guessed.
        document |= {"exact": exact, "flows": flows, "stored_checksum": _stored_checksum(execution_id, stored, flows)}
    return {**document, "checksum": _checksum(json.encode(document))}


def read_export(path: Path) -> Export:
    """Raises `InputError`, with the file's name, unless it is a whole export that this release can read."""
    with file_errors(path, "read"):
        data = path.read_bytes()
    try:
        version = json.decode(data, type=_ExportHeader).format
    except (MsgspecError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a JSON export from `quoral runs export`, or is cut short: {error}") from None
    if not 1 <= version <= FORMAT_VERSION:
        raise InputError(f"{path} is an export in format {version}, and this release reads up to {FORMAT_VERSION}")
    try:
        document = json.decode(data, type=_ExportDocument)
        has_checksum = version > 1 or document.checksum or document.stored_checksum or document.flows or document.exact
        if has_checksum and document.checksum != _checksum(data):
            raise ValueError("it does not match its checksum, so it was changed after it was written")
        if not document.omits_private:
            return _read(document)
    except (MsgspecError, ValueError, RecursionError, UsageError) as error:
        raise InputError(f"{path} is a damaged export: {error}") from None
    raise InputError(f"{path} lacks the private and excluded fields of its values; export it again with --with-private")


async def import_export(store: Store, export: Export) -> bool:
    """Gives `False` if it was imported before. Raises `ExecutionConflictError` if another execution has an id of it."""
    present = await store.read_many(export.journals)
    for id, events in present.items():
        wanted = export.journals[id]
        if events[: len(wanted)] != wanted:
            raise ExecutionConflictError(f"{store.address} already has an execution {id!r}; import into another store")
    if export.id not in present:  # An import that was cut off has written some of the children.
        await write_journals(
            store, {id: each for id, each in export.journals.items() if id not in present}, export.flows
        )
    return export.id not in present


def _read(document: _ExportDocument) -> Export:
    stored = {
        id: [document.exact.get(id, {}).get(at, "").encode() or _compact(bytes(raw)) for at, raw in enumerate(events)]
        for id, events in document.journals.items()
    }
    if document.checksum and document.stored_checksum != _stored_checksum(document.id, stored, document.flows):
        raise ValueError("its keys were reordered, as by sorting, and their order is part of its values")
    decode = json.Decoder(ev.StoredEvent).decode
    journals: dict[str, list[ev.Event]] = {id: list(map(decode, events)) for id, events in stored.items()}
    for events in journals.values():
        restore(events, 0, 0)
    tree = {id: journals[id] for id in _tree_ids(document.id, journals)}
    try:
        result_json(Result(document.id, tree))
        standalone = _standalone(tree)
    except (LookupError, ArithmeticError, AssertionError) as error:
        raise ValueError(f"its events do not follow from each other ({error!r})") from None
    flows = {digest: StoredFlow(digest, shape.encode()) for digest, shape in document.flows.items()}
    for digest, flow in flows.items():  # A store trusts the first shape that it gets under a digest.
        if digest_of(flow.shape) != digest:
            raise ValueError(f"the flow {digest} does not match its digest")
    return Export(document.id, standalone, flows)


def _tree_ids(root_id: str, journals: Mapping[str, Sequence[ev.Event]]) -> list[str]:
    check_id(root_id)
    ids, seen = [root_id], {root_id}
    for id in ids:
        events = journals.get(id)
        if not events or type(started := events[0]) is not ev.ExecutionStarted:
            raise ValueError(f"the journal of {id!r} is missing, or has lost its start")
        if id != root_id and not started.ancestors:
            raise ValueError(f"{id!r} is not a child")
        for event in events:
            if type(event) is ev.ChildStarted and event.child_id not in seen:
                seen.add(event.child_id)
                ids.append(event.child_id)
    return ids


def _standalone(tree: Mapping[str, list[ev.Event]]) -> dict[str, list[ev.Event]]:
    """Cut the tree's ties to the store that it came from, which has booked its calls."""
    journals: dict[str, list[ev.Event]] = {}
    links: dict[str, tuple[ev.Link, ...]] = {}
    for id, (started, *rest) in tree.items():
        assert isinstance(started, ev.ExecutionStarted)
        ancestors = links.get(id, ())
        start = replace(started, ancestors=ancestors, map_id=None, thread=None)
        lost = [
            ev.CallEnded(rest[-1].at, call.path, key=call.key, outcome="lost", usage=call.estimate)
            for call in ReplayState(tree[id]).open_calls.values()
        ]
        journals[id] = [start, *map(_as_imported, [*rest, *lost])]
        for event in rest:
            if type(event) is ev.ChildStarted and isinstance(child := tree[event.child_id][0], ev.ExecutionStarted):
                links[event.child_id] = (*ancestors, replace(child.ancestors[-1], execution_id=id))
    return journals


def _as_imported(event: ev.Event) -> ev.Event:
    return replace(event, is_imported=True) if type(event) is ev.CallEnded else event


def _compact(data: bytes) -> bytes:
    """The same for any spacing and escaping of the JSON."""
    with suppress(MsgspecError, RecursionError):
        return json.encode(json.decode(data))
    return b""


def _checksum(data: bytes) -> str:
    content = stdlib_json.loads(data)
    content.pop("checksum", None)
    return sha256(stdlib_json.dumps(content, sort_keys=True).encode()).hexdigest()


def _stored_checksum(id: str, stored: Mapping[str, list[bytes]], flows: Mapping[str, str]) -> str:
    digest = sha256(json.encode([id, sorted(flows.items())]))
    for execution_id, events in sorted(stored.items()):
        digest.update(b"\n".join([json.encode(execution_id), *events, b""]))
    return digest.hexdigest()
