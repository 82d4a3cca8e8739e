"""Every change to the tables, as data. A database applies a whole batch of these in one statement.

Each database compiles the SQL below once for a connection: SQLite into triggers, PostgreSQL into a function.
A parameter is a field of the operation, or `:owner`.
"""

from typing import ClassVar

from msgspec import Struct

from quoral.journal.index import Units
from quoral.stores.sql.conditions import (
    HAS_ENDED,
    HAS_WORK_LEFT,
    IS_HELD,
    IS_LIVE_HOLD,
    MAY_BE_TAKEN,
    NOBODY,
    ready_numbers,
    thread_head,
)

# `owner + 0` keeps a planner on the index of ids.
_IS_MINE = "id = :id AND epoch = :epoch AND owner + 0 = :owner"
_NUMBER = "(SELECT number FROM executions WHERE id = :id)"
_EXTEND = f"UPDATE executions SET length = :length, updated_at = :at{{}} WHERE {_IS_MINE} AND length = :position"
_ADD_CHUNK = f"INSERT INTO chunks VALUES ({_NUMBER}, :position, :events)"
_OUTCOME = "status = :status, finish = :finish, error = :error, is_indexed = FALSE"
_RELEASE = "owner = NULL, is_ready = (:is_ready AND {0}), wake_at = CASE WHEN {0} THEN :wake_at END"
_FREE_ALL = "DELETE FROM holds WHERE execution_id = :id"
_TAKE = """UPDATE executions
    SET owner = :owner, epoch = epoch + 1, claim_ticket = :ticket, is_ready = FALSE, wake_at = NULL"""
_TAKEN = ("id, epoch, number", "executions WHERE owner = :owner AND claim_ticket = :ticket")
_LIMITS_HELD = "(SELECT coalesce(max(line + 1), 0) FROM holds WHERE execution_id = :id AND key = :key)"
_OTHER_HOLDS = "FROM holds WHERE pool = :pool AND NOT (execution_id = :id AND key = :key)"
_TREE = (
    "SELECT {0} FROM executions WHERE id = :id "
    "UNION ALL SELECT {0} FROM executions WHERE root_id = :id AND parent_id IS NOT NULL"
)
_TAGS = "[tags (SELECT tags FROM executions WHERE id = :id)]"
"""Those of the execution `id`, which are those of its whole tree."""
_PAUSE_NUMBER = "(SELECT number FROM pauses WHERE id = :pause_id)"
_THREAD_LENGTH = "(SELECT coalesce(max(position), 0) FROM exchanges WHERE thread = :pool)"
_AS_READ = f"""executions WHERE id = :id AND status = :status AND started_at = :started_at
    AND (length = :length OR NOT {HAS_ENDED})"""
_UNITS = ":picos, :tokens, :calls, :estimated, :unpriced"
_ADD_UNITS = ", ".join(f"{unit} = {{0}}.{unit} + :{unit}" for unit in Units.__struct_fields__)


class Operation(Struct, frozen=True, gc=False):
    statements: ClassVar[tuple[str, ...]]
    is_guard: ClassVar[bool] = False
    """Whether the batch is rolled back if the first statement changes no row."""
    answer: ClassVar[tuple[str, str] | None] = None
    """The columns and source of rows to give back afterwards, each led by the operation's `ticket`."""


class OnExecution(Operation, frozen=True):
    """Runs while no other transaction changes the execution `id`."""

    id: str


class OnPool(Operation, frozen=True):
    """Runs while no other transaction books anything on `pool`. A thread is locked as the pool of its name."""

    pool: str


class SaveFlow(Operation, frozen=True):
    digest: str
    shape: bytes

    statements = ("INSERT INTO flows VALUES (:digest, :shape) ON CONFLICT DO NOTHING",)


class CreateIfNew(Operation, frozen=True):
    id: str
    root_id: str
    parent_id: str | None
    map_id: str | None
    workflow: str
    stands_alone: bool
    is_queued: bool
    started_at: float
    at: float
    length: int
    events: bytes
    flow: str
    tags: str | None
    thread: str | None

    statements = (
        """INSERT INTO executions (
            id, root_id, parent_id, map_id, workflow, stands_alone, started_at, updated_at, length,
            flow, tags, thread, status, owner, epoch, is_ready)
        VALUES (
            :id, :root_id, :parent_id, :map_id, :workflow, :stands_alone, :started_at, :at, :length,
            :flow, :tags, :thread,
            CASE WHEN :is_queued THEN 'queued' ELSE 'running' END, CASE WHEN NOT :is_queued THEN :owner END,
            CASE WHEN :is_queued THEN 0 ELSE 1 END, :is_queued)
        ON CONFLICT DO NOTHING""",
        f"INSERT INTO chunks VALUES ({_NUMBER}, 0, :events) ON CONFLICT DO NOTHING",
    )


class Create(CreateIfNew, frozen=True):
    is_guard = True


class IndexTags(Operation, frozen=True):
    id: str

    statements = (
        f"INSERT INTO execution_tags SELECT tag, {_NUMBER} FROM ({_TAGS}) AS given WHERE TRUE ON CONFLICT DO NOTHING",
    )


class IndexText(OnExecution, frozen=True):
    """Changes nothing if the execution's outcome has changed since its text was read."""

    status: str
    started_at: float
    length: int
    terms: str
    preview: bytes

    statements = (
        f"DELETE FROM words WHERE rowid = (SELECT number FROM {_AS_READ})",
        f"INSERT INTO words (rowid, terms) SELECT number, [terms :terms] FROM {_AS_READ}",
        f"INSERT INTO previews SELECT number, :preview FROM {_AS_READ} "
        "ON CONFLICT (execution) DO UPDATE SET data = :preview",
        f"UPDATE executions SET is_indexed = TRUE WHERE number = (SELECT number FROM {_AS_READ})",
    )


class CompactWords(Operation, frozen=True):
    statements = ("[compact words]",)


class SetFlow(OnExecution, frozen=True):
    flow: str

    statements = ("UPDATE executions SET flow = :flow WHERE id = :id",)


class Append(OnExecution, frozen=True):
    epoch: int
    position: int
    length: int
    at: float
    events: bytes

    is_guard = True
    statements: ClassVar[tuple[str, ...]] = (_EXTEND.format(""), _ADD_CHUNK)


class AppendLast(Append, frozen=True):
    """`Append`, `SetOutcome` and `ReleaseExecution` as one update, the usual last write. An ended one is not ready."""

    status: str
    finish: str | None
    error: str | None
    is_ready: bool
    wake_at: float | None

    statements = (_EXTEND.format(f", {_OUTCOME}, {_RELEASE.format('stands_alone')}"), _ADD_CHUNK, _FREE_ALL)


class Fence(OnExecution, frozen=True):
    epoch: int
    position: int | None

    is_guard = True
    statements = (f"UPDATE executions SET length = length WHERE {_IS_MINE} AND length = coalesce(:position, length)",)


class SetOutcome(OnExecution, frozen=True):
    status: str
    finish: str | None
    error: str | None

    statements = (f"UPDATE executions SET {_OUTCOME} WHERE id = :id",)


class ReleaseExecution(OnExecution, frozen=True):
    is_ready: bool
    wake_at: float | None

    statements = (f"UPDATE executions SET {_RELEASE.format(MAY_BE_TAKEN)} WHERE id = :id", _FREE_ALL)


class InsertPause(OnExecution, frozen=True):
    pause_id: str
    path: str
    name: str
    at: float
    closes_at: float | None
    input: bytes
    schema: bytes
    refused_answer: bytes
    refusal: bytes

    statements = (
        """INSERT INTO pauses (
            id, execution_id, root_id, workflow, path, name, state, opened_at, closes_at, input, answer_schema,
            refused_answer, refusal)
        SELECT :pause_id, id, root_id, workflow, :path, :name, 'open', :at, :closes_at, :input, :schema,
            :refused_answer, :refusal
        FROM executions WHERE id = :id
        ON CONFLICT (id) DO UPDATE SET path = :path, name = :name, state = 'open', opened_at = :at,
            closes_at = :closes_at, input = :input, answer_schema = :schema,
            refused_answer = :refused_answer, refusal = :refusal,
            answer = NULL, answered_at = NULL, answer_member = NULL""",
        f"INSERT INTO pause_tags SELECT tag, {_PAUSE_NUMBER} FROM ({_TAGS}) AS given WHERE TRUE ON CONFLICT DO NOTHING",
    )


class ClosePause(OnExecution, frozen=True):
    pause_id: str
    state: str

    statements = (
        "UPDATE pauses SET state = :state WHERE id = :pause_id",
        f"DELETE FROM pause_tags WHERE tag [in {_TAGS}] AND number = {_PAUSE_NUMBER}",
    )


class ClearPauseInput(OnExecution, frozen=True):
    pause_id: str
    empty: bytes

    statements = ("UPDATE pauses SET input = :empty WHERE id = :pause_id AND execution_id = :id",)


class AnswerPause(OnExecution, frozen=True):
    pause_id: str
    at: float

    is_guard = True
    statements = (
        """UPDATE pauses SET state = 'answered'
        WHERE id = :pause_id AND state || '' = 'open' AND coalesce(:at < closes_at, TRUE)""",
    )


class SaveAnswer(OnExecution, frozen=True):
    pause_id: str
    at: float
    data: bytes
    member: str

    statements = ("UPDATE pauses SET answer = :data, answered_at = :at, answer_member = :member WHERE id = :pause_id",)


class AddSpend(Operation, frozen=True):
    pool: str
    picos: int
    tokens: int
    calls: int
    estimated: int
    unpriced: int

    statements = (
        f"""INSERT INTO spend VALUES (:pool, :owner, {_UNITS})
        ON CONFLICT (pool, owner) DO UPDATE SET {_ADD_UNITS.format("spend")}""",
    )


class AddKeyedSpend(OnPool, frozen=True):
    picos: int
    tokens: int
    calls: int
    estimated: int
    unpriced: int

    statements = (AddSpend.statements[0].replace(":owner", str(NOBODY)),)


class AddTagSpend(Operation, frozen=True):
    name: str
    value: str
    day: str
    picos: int
    tokens: int
    calls: int
    estimated: int
    unpriced: int

    statements = (
        f"""INSERT INTO tag_spend VALUES (:name, :value, :day, :owner, {_UNITS})
        ON CONFLICT (name, value, day, owner) DO UPDATE SET {_ADD_UNITS.format("tag_spend")}""",
    )


class JoinThread(OnPool, frozen=True):
    id: str

    statements = (
        "INSERT INTO thread_queue (thread, execution_id) VALUES (:pool, :id) ON CONFLICT DO NOTHING",
        "UPDATE executions SET thread_length = NULL WHERE id = :id AND thread_length IS NOT NULL",
    )


class LeaveThread(OnPool, frozen=True):
    id: str

    statements = (
        "DELETE FROM thread_queue WHERE execution_id = :id",
        f"UPDATE executions SET thread_length = {_THREAD_LENGTH} WHERE id = :id",
    )


class AddExchange(OnPool, frozen=True):
    data: bytes

    statements = (f"INSERT INTO exchanges VALUES (:pool, {_THREAD_LENGTH} + 1, :data)",)


class WakeThread(OnPool, frozen=True):
    statements = (
        f"""UPDATE executions SET is_ready = TRUE
        WHERE id = ({thread_head(":pool")}) AND owner IS NULL AND status = 'queued'""",
    )


class DeleteEmptyThread(OnPool, frozen=True):
    statements = (
        "DELETE FROM exchanges WHERE thread = :pool AND NOT EXISTS (SELECT 1 FROM executions WHERE thread = :pool)",
    )


class Send(OnExecution, frozen=True):
    key: str
    wakes: bool
    is_retry: bool
    event: bytes

    # All that the inbox of an ended execution holds begins with a request for a retry.
    statements = (
        f"""INSERT INTO inbox (recipient, key, wakes, is_retry, event)
        SELECT id, :key, :wakes, :is_retry, :event FROM executions
        WHERE id = :id AND (NOT {HAS_ENDED} OR :is_retry OR EXISTS (SELECT 1 FROM inbox WHERE recipient = :id))
        ON CONFLICT DO NOTHING""",
    )


class Consume(OnExecution, frozen=True):
    key: str

    statements = ("DELETE FROM inbox WHERE recipient = :id AND key = :key",)


class SweepInbox(OnExecution, frozen=True):
    statements = (
        f"""DELETE FROM inbox WHERE recipient = :id AND (SELECT {HAS_ENDED} FROM executions WHERE id = :id)
        AND coalesce(number < (SELECT min(number + 0) FROM inbox WHERE recipient = :id AND is_retry), TRUE)""",
    )


class HoldInPool(OnPool, frozen=True):
    """Holds the amount against one limit, if it fits and is held against all the earlier ones.

    The first limit that it does not fit answers with what is spent in its pool, and what live and dead owners hold.
    """

    id: str
    epoch: int
    key: str
    line: int
    """The limit's position in the reservation, named after the column that stores it."""
    lapses: bool
    picos: int
    tokens: int
    calls: int
    max_picos: int | None
    max_tokens: int | None
    max_calls: int | None
    ticket: int

    statements = (
        f"""INSERT INTO holds SELECT :id, :key, :pool, :line, :epoch, :picos, :tokens, :calls
        WHERE :line = {_LIMITS_HELD} AND NOT (
            SELECT coalesce(
                coalesce(sum(picos), 0) + :picos > :max_picos OR coalesce(sum(tokens), 0) + :tokens > :max_tokens
                OR coalesce(sum(calls), 0) + :calls > :max_calls, FALSE)
            FROM (
                SELECT picos, tokens, calls FROM spend WHERE pool = :pool
                UNION ALL SELECT picos, tokens, calls {_OTHER_HOLDS} AND (NOT :lapses OR {IS_LIVE_HOLD})
            ) AS used)
        ON CONFLICT (execution_id, key, pool) DO UPDATE SET line = :line""",
    )
    answer = (
        ":line, kind, sum(picos), sum(tokens), sum(calls)",
        f"""(
            SELECT 'spent' AS kind, 0 AS picos, 0 AS tokens, 0 AS calls
            UNION ALL SELECT 'spent', picos, tokens, calls FROM spend WHERE pool = :pool
            UNION ALL SELECT CASE WHEN {IS_LIVE_HOLD} THEN 'live' ELSE 'dead' END, picos, tokens, calls {_OTHER_HOLDS}
        ) AS used WHERE :line = {_LIMITS_HELD} GROUP BY kind""",
    )


class FreePartialHold(OnExecution, frozen=True):
    key: str
    limits: int

    statements = (f"DELETE FROM holds WHERE execution_id = :id AND key = :key AND {_LIMITS_HELD} < :limits",)


class Free(OnExecution, frozen=True):
    key: str

    statements = ("DELETE FROM holds WHERE execution_id = :id AND key = :key",)


class FreeStale(OnExecution, frozen=True):
    epoch: int

    statements = ("DELETE FROM holds WHERE execution_id = :id AND epoch < :epoch",)


class Pace(OnPool, frozen=True):
    amount: float
    per_second: float
    now: float
    ticket: int

    statements = (
        """INSERT INTO rates VALUES (:pool, :per_second - :amount, :now)
        ON CONFLICT (pool) DO UPDATE SET at = [greatest rates.at, :now],
            level = [least :per_second, rates.level + [greatest 0, :now - rates.at] * :per_second] - :amount""",
    )
    answer = ("level", "rates WHERE pool = :pool")


class Take(OnExecution, frozen=True):
    force: bool
    ticket: int

    statements = (f"{_TAKE} WHERE id = :id AND (:force OR NOT {IS_HELD})",)
    answer = _TAKEN


class TakeReady(Operation, frozen=True):
    workflows: str
    flows: str | None
    now: float
    limit: int
    root_id: str | None
    ticket: int

    statements = (f"{_TAKE} WHERE number [in {ready_numbers('[skip_locked]')}]",)
    answer = _TAKEN


class TakeWaiting(TakeReady, frozen=True):
    statements = (f"{_TAKE} WHERE number [in {ready_numbers('[skip_locked]', only_waiting=True)}]",)


class Abandon(OnExecution, frozen=True):
    epoch: int

    statements = (f"UPDATE executions SET owner = {NOBODY} WHERE {_IS_MINE}",)


class AbandonTaken(Operation, frozen=True):
    ticket: int

    statements = (f"UPDATE executions SET owner = {NOBODY} WHERE owner = :owner AND claim_ticket = :ticket",)


class SetAside(OnExecution, frozen=True):
    """Release a corrupt execution so that no worker takes it again."""

    epoch: int
    error: str

    is_guard = True
    statements = (
        f"""UPDATE executions SET owner = NULL, error = CASE WHEN {HAS_ENDED} THEN error ELSE :error END,
            status = CASE WHEN {HAS_ENDED} THEN status ELSE 'interrupted' END WHERE {_IS_MINE}""",
        "UPDATE inbox SET wakes = FALSE WHERE recipient = :id",
    )


class ReplaceJournal(OnExecution, frozen=True):
    """Fences out whoever holds the execution."""

    length: int
    events: bytes

    statements = (
        """UPDATE executions SET length = :length, owner = NULL, epoch = epoch + 1, is_ready = FALSE, wake_at = NULL
        WHERE id = :id""",
        f"""INSERT INTO chunks SELECT -execution, position, events FROM chunks WHERE execution = {_NUMBER}
        ON CONFLICT DO NOTHING""",
        f"DELETE FROM chunks WHERE execution = {_NUMBER}",
        "INSERT INTO chunks SELECT number, 0, :events FROM executions WHERE id = :id",
        "UPDATE pauses SET state = 'withdrawn' WHERE execution_id = :id AND state = 'open'",
    )


class Rename(OnExecution, frozen=True):
    new_id: str

    is_guard = True
    statements = (
        f"""UPDATE executions SET id = :new_id, root_id = :new_id, map_id = NULL
        WHERE id = :id AND parent_id IS NULL AND NOT {HAS_WORK_LEFT}
            AND NOT EXISTS (SELECT 1 FROM executions WHERE id = :new_id)""",
        """UPDATE executions SET root_id = :new_id, map_id = NULL,
            parent_id = CASE WHEN parent_id = :id THEN :new_id ELSE parent_id END
        WHERE root_id = :id AND parent_id IS NOT NULL""",
        """UPDATE pauses SET root_id = :new_id,
            execution_id = CASE WHEN execution_id = :id THEN :new_id ELSE execution_id END WHERE root_id = :id""",
        "UPDATE spend SET pool = :new_id WHERE pool = :id",
    )


class DeleteTree(OnExecution, frozen=True):
    before: float

    is_guard = True
    statements = (
        f"""UPDATE executions SET length = length WHERE id = :id AND NOT EXISTS (
            SELECT 1 FROM executions
            WHERE number [in {_TREE.format("number")}] AND (updated_at >= :before OR {HAS_WORK_LEFT}))""",
        f"DELETE FROM chunks WHERE execution [in {_TREE.format('number')}]",
        f"DELETE FROM chunks WHERE execution [in {_TREE.format('-number')}]",
        f"DELETE FROM words WHERE rowid [in {_TREE.format('number')}]",
        f"DELETE FROM previews WHERE execution [in {_TREE.format('number')}]",
        f"DELETE FROM spend WHERE pool [in {_TREE.format('id')}]",
        f"DELETE FROM holds WHERE execution_id [in {_TREE.format('id')}]",
        f"DELETE FROM execution_tags WHERE tag [in {_TAGS}] AND number [in {_TREE.format('number')}]",
        f"DELETE FROM pause_tags WHERE tag [in {_TAGS}] AND number [in SELECT number FROM pauses WHERE root_id = :id]",
        "DELETE FROM pauses WHERE root_id = :id",
        f"DELETE FROM executions WHERE number [in {_TREE.format('number')}]",
    )


class DeleteEmptyMap(Operation, frozen=True):
    map_id: str
    pool: str

    statements = (
        "DELETE FROM spend WHERE pool = :pool AND NOT EXISTS (SELECT 1 FROM executions WHERE map_id = :map_id)",
        "DELETE FROM map_inputs WHERE map_id = :map_id "
        "AND NOT EXISTS (SELECT 1 FROM executions WHERE map_id = :map_id)",
    )


class SaveMapInputs(Operation, frozen=True):
    map_id: str
    at: float
    data: bytes

    statements = (
        "INSERT INTO map_inputs VALUES (:map_id, :at, :data) ON CONFLICT (map_id) DO UPDATE SET at = :at, data = :data",
    )


def body_of(kind: type[Operation], *, guard: str, answer: str) -> str:
    """Its statements in a database's own words: `guard` fails if no row changed, and `answer` takes two `{}`."""
    first, *rest = kind.statements
    answers = [answer.format(*kind.answer)] if kind.answer else []
    return "; ".join([first, *([guard] if kind.is_guard else []), *rest, *answers])


def _kinds(base: type[Operation]) -> list[type[Operation]]:
    below = [kind for subclass in base.__subclasses__() for kind in _kinds(subclass)]
    return [base, *below] if hasattr(base, "statements") else below


FREQUENT: tuple[type[Operation], ...] = (
    Append,
    Create,
    AppendLast,
    SweepInbox,
    AddSpend,
    Free,
    CreateIfNew,
    IndexTags,
    SaveFlow,
)
"""Most batches hold only these, so a database looks for them first."""
CODES = {kind: code for code, kind in enumerate(dict.fromkeys([*FREQUENT, *_kinds(Operation)]), 1)}
"""The number of each kind of operation. It is never stored."""
