"""Tells rows with equal inputs apart by the cells that the workflow does not read, so that each keeps its key."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import count

from quoral.cli.run.rows import BatchRows, numbered


def pair_equal_rows(rows: BatchRows, earlier: Collection[str], cells_of: Callable[[str], Sequence[str]]) -> None:
    """`earlier` has the keys in the output table, and `cells_of` gives the row that has one of them."""
    repeated = {key.partition("-")[0] for key in (*earlier, *rows.numbers) if "-" in key}
    before: dict[str, dict[str, Sequence[str]]] = defaultdict(dict)
    now: dict[str, dict[int, Sequence[str]]] = defaultdict(dict)
    for key in earlier:
        if (digest := key.partition("-")[0]) in repeated:
            before[digest][key] = cells_of(key)
    for name, row in rows if before else ():
        if name is not None and (digest := name.partition("-")[0]) in before:
            now[digest][row.number] = [rows.table.dialect.cell(cell) for cell in rows.table.cells(row)]
    unread = [at for at in range(len(rows.table.columns)) if at not in rows.table.used_columns]
    keys: dict[int, str] = {}
    for digest, group in now.items():
        keys |= _pair(digest, before[digest], group, unread)
    rows.pair(keys)


def _pair(
    digest: str, before: Mapping[str, Sequence[str]], now: Mapping[int, Sequence[str]], unread: Sequence[int]
) -> dict[int, str]:
    """Rows that are alike in every cell pair first. Then blank cells are left out, since people type into those."""
    filled = [at for at in unread if all(cells[at] for cells in now.values())]
    known = [at for at in filled if any(cells[at] for cells in before.values())]
    keys: dict[int, str] = {}
    for columns in (unread, known, []):
        taken, waiting = set(keys.values()), defaultdict[tuple[str, ...], deque[str]](deque)
        for key, cells in before.items():
            if key not in taken:
                waiting[tuple(cells[at].strip() for at in columns)].append(key)
        for number, cells in now.items():
            if number not in keys and (alike := waiting[tuple(cells[at].strip() for at in columns)]):
                keys[number] = alike.popleft()
    free = (key for at in count(1) if (key := numbered(digest, at)) not in before)
    return {number: keys.get(number) or next(free) for number in now}
