"""All that `SqlStore` needs from a database: commit a list of operations, and run a query.

The SQL is written once. `:name` is a parameter, and `[name]` or `[name argument]` is a macro that each
database spells in its own way:

- `[now]`: the time that leases are compared with, in seconds since the Unix epoch;
- `[least a, b]` and `[greatest a, b]`;
- `[in SELECT ...]`: membership, planned as one index look-up for each row of the subquery;
- `[items :name]`: a query for the strings in a JSON array;
- `[tags json]`: a query for the members of a JSON object, each as `tag`, written `NAME=VALUE`;
- `[text_index name]`: create a table of `rowid` and `terms` with a text index, and `[compact name]`: drop from that
  index what was deleted;
- `[terms :name]`: words with spaces between them, as a value of `terms`;
- `[matching :name]`: a query for the executions that have all such words in `words`. One that ends in `*` is a prefix;
- `[matches :name]`: whether the execution `number` is among those;
- `[skip_locked]`: lock the rows of a query, and pass over those that another transaction has;
- `[serial]` and `[bytes]`: the types of a rising primary key and of a blob.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from quoral.core.errors import StoreError
from quoral.stores.sql.operations import Operation
from quoral.stores.sql.thread import Notify
from quoral.stores.watchers import Topics

Row = Sequence[Any]
Committed = Callable[[Sequence[Row] | StoreError], None]

PARAMETER = re.compile(r"(?<!:):([a-z_]+)")
_INNERMOST_MACRO = re.compile(r"\[([a-z_]+)\s?([^\[\]]*)\]")


class RejectedError(StoreError):
    """A batch was rolled back because of something in it, so that the rest of it would commit."""


class GuardError(RejectedError):
    """An operation that had to change a row found none."""


def expand(sql: str, macros: Mapping[str, str]) -> str:
    """Spell out the macros. `{}` in a spelling stands for the argument."""
    count = 1
    while count:
        sql, count = _INNERMOST_MACRO.subn(lambda found: macros[found[1]].format(found[2]), sql)
    return sql


class Database(ABC):
    address: str
    announcement: str | None = None
    """The statement that raises `mail` for other owners, unless any commit does."""

    @abstractmethod
    async def exists(self) -> bool: ...

    @abstractmethod
    async def open(self, owner: int, notify: Notify) -> None:
        """Keep the lease of `owner` until `close`, and call `notify` on the event loop for what others do."""

    @abstractmethod
    async def close(self) -> None: ...

    def give_up_if_unreachable(self) -> None:  # noqa: B027
        """As in `Store`."""

    @abstractmethod
    def commit(self, operations: list[Operation], topics: Topics, done: Committed) -> None:
        """Apply all of the operations, once and in order, or none. Only one commit is in flight at a time.

        Later, on the event loop, `done` receives the rows that they answer with.
        """

    @abstractmethod
    async def fetch(self, query: str, **parameters: object) -> Sequence[Row]:
        """Run one statement. If it writes, as the token channel's do, it does not wait for the disk."""
