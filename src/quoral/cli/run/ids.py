"""Names a batch after its file, and checks that its rows are named as in its earlier runs."""

import hashlib
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from quoral.cli.output import say
from quoral.cli.run.rows import BatchRows
from quoral.cli.stores import SQLITE
from quoral.core.encoding.stored import from_envelope, is_exact
from quoral.core.errors import InputError
from quoral.stores.contract import Store
from quoral.tables.sheet import Sheet

_PAGE = 1000
_NEWEST = 32
_LONGEST_FOLDER = 80
_DIGEST = re.compile(r"[0-9a-f]{20}(-[0-9]+)?")


async def default_batch_id(
    store: Store, workflow: str, rows: BatchRows, written_ids: Callable[[], Iterable[str]]
) -> str:
    """The same id for one file wherever the command runs. `written_ids` gives the executions in the output file.

    Batches were once named without their folder and extension. One of those goes on if its rows are mostly this file's.
    """
    source = rows.table.path
    name = source.stem if source.suffix == ".jsonl" else source.name
    short, full = f"{workflow}-{source.stem}", f"{workflow}-{_folder(source, store.address)}{name}"
    if short == full or isinstance(rows.table, Sheet) or await store.summaries(map_id=full, limit=1):
        return full
    stored = await _stored_ids(store, short)
    written = [id for id in written_ids() if id.startswith(f"{short}:")]
    for ids in (stored, stored[:_NEWEST], written):
        if _overlap_much([id.removeprefix(f"{short}:") for id in ids], rows.numbers):
            say(f"{source} continues the batch {short}, which has its rows")
            return short
    return full


async def check_keys(store: Store, batch_id: str, rows: BatchRows, written_ids: Iterable[str]) -> None:
    """Raises `InputError` if rows that have run would be paid for again under other keys."""
    written = {id.removeprefix(f"{batch_id}:") for id in written_ids if id.startswith(f"{batch_id}:")}
    earlier = written | {id.removeprefix(f"{batch_id}:") for id in await _stored_ids(store, batch_id)}
    if not earlier or not rows.numbers:
        return
    had_key, has_key = (not all(map(_DIGEST.fullmatch, keys)) for keys in (earlier, rows.numbers))
    if had_key != has_key and earlier.isdisjoint(rows.numbers):
        how = "with" if had_key else "without"
        raise InputError(
            f"the batch {batch_id} ran {how} --key; do so again, or give a new --id to run every row afresh"
        )
    gone = {key.lstrip("0"): key for key in earlier if key.isdigit() and key not in rows.numbers}
    for key, number in rows.numbers.items():
        if key.isdigit() and key not in earlier and (before := gone.get(key.lstrip("0"))):
            raise InputError(
                f"{rows.table.where(number)}: the --key value {key!r} was {before!r} in an earlier run, "
                "and would run again; restore the leading zeros as they were, or give a new --id"
            )
    if rows.key_column is not None and not earlier.issuperset(rows.numbers):
        await _check_renamed(store, batch_id, rows, earlier, (written or earlier).difference(rows.numbers))


async def _check_renamed(store: Store, batch_id: str, rows: BatchRows, earlier: set[str], gone: set[str]) -> None:
    """Refuses a new key whose input is that of a key that has gone."""
    inputs: dict[bytes, str] = {}
    for old in sorted(gone):
        if (started := await store.read_start(f"{batch_id}:{old}")) is not None:
            inputs[_input_digest(bytes(started.input))] = old
    for key, row in rows if inputs else ():
        data = None if key in earlier else rows.stored_input(row)
        if data is not None and (before := inputs.get(_input_digest(data))):
            raise InputError(
                f"{rows.table.where(row.number)}: its input ran under the --key value {before!r}, which is gone, "
                f"and would run again as {key!r}; restore that key or use the same --key, "
                "or give a new --id to run every row afresh"
            )


def _input_digest(data: bytes) -> bytes:
    """The same for the same given data, whatever defaults were filled in."""
    given = from_envelope(data)[1] if is_exact(data) else None
    return hashlib.blake2b(given.encode() if given else data, digest_size=16).digest()


def _folder(source: Path, address: str) -> str:
    """The file's folder relative to the SQLite store's, so that the two can move together; otherwise a digest of it."""
    folder = source.parent.resolve()
    home = Path.cwd() if address == "memory" else None
    if address.startswith(SQLITE):
        home = Path(address.removeprefix(SQLITE)).resolve().parent
        home = home.parent if home.name == ".quoral" else home
    if home is not None and folder.is_relative_to(home):
        below = "".join(f"{part}/" for part in folder.relative_to(home).parts)
        if len(below) <= _LONGEST_FOLDER and below.isprintable():
            return below
    return hashlib.blake2b(bytes(folder), digest_size=4).hexdigest() + "/"


async def _stored_ids(store: Store, batch_id: str) -> list[str]:
    """Newest first."""
    ids: list[str] = []
    while page := await store.summaries(map_id=batch_id, before=ids[-1] if ids else None, limit=_PAGE):
        ids += [row.id for row in page]
    return ids


def _overlap_much(some: Collection[str], others: Collection[str]) -> bool:
    return 2 * sum(key in others for key in some) > min(len(some), len(others))
