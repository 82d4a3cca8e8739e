"""The id of a batch that was given none: the same for one file wherever the command runs, and another for another."""

import hashlib
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from quoral.cli.output import say
from quoral.cli.run.batch_rows import BatchRows
from quoral.stores.contract import Store

_SQLITE = "sqlite:///"
_PAGE = 1000
_NEWEST = 32
_LONGEST_FOLDER = 80


async def default_batch_id(
    store: Store, workflow: str, rows: BatchRows, written_ids: Callable[[], Iterable[str]]
) -> str:
    """`written_ids` gives the executions in the output file.

    Batches were once named without their folder. One of those goes on if its rows are mostly this file's.
    """
    source = rows.table.path
    short, full = f"{workflow}-{source.stem}", f"{workflow}-{_folder(source, store.address)}{source.stem}"
    if short == full or await store.summaries(map_id=full, limit=1):
        return full
    stored = await _stored_ids(store, short)
    written = [id for id in written_ids() if id.startswith(f"{short}:")]
    for ids in (stored, stored[:_NEWEST], written):
        if _overlap_much([id.removeprefix(f"{short}:") for id in ids], rows.numbers):
            say(f"{source} continues the batch {short}, which has its rows")
            return short
    return full


def _folder(source: Path, address: str) -> str:
    """From the folder that a SQLite store serves, so that the two can move together. Any other folder is a digest."""
    folder = source.parent.resolve()
    home = Path.cwd() if address == "memory" else None
    if address.startswith(_SQLITE):
        home = Path(address.removeprefix(_SQLITE)).resolve().parent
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
