"""The tables. With the events, this file is the stored format.

`chunks` is the journal: one row for each write, holding its events as a JSON array. The rest is either an
index that the same transaction keeps, or coordination. The chunks of a corrupt journal that was replaced are kept
under the negative of their execution's number.

An execution's `owner` is NULL once it is released, and otherwise counts only while that row of `owners`
has not expired. `is_ready` and `wake_at` are set only on released executions that workers may take.
`spend` has a row for each pool and owner, so that owners never wait for each other to add to a pool. The pools of
keyed budgets outlive any number of owners, so each has one row, which belongs to nobody.

A tag is indexed as `NAME=VALUE` beside the number of each execution, and of each open pause, that has it.

`words` is the database's own text index, in which `rowid` is an execution's number. It and `previews` are written
later than the journal, as `search.py` explains.
"""

from quoral.core.errors import StoreError
from quoral.journal.format import FORMAT_VERSION
from quoral.journal.index import MAP_POOL_PREFIX

_FORMAT_1 = (
    "CREATE TABLE owners (id bigint PRIMARY KEY, expires_at double precision NOT NULL)",
    "CREATE TABLE flows (digest text PRIMARY KEY, shape [bytes] NOT NULL)",
    """CREATE TABLE executions (
        number [serial], id text NOT NULL UNIQUE, root_id text NOT NULL, parent_id text, map_id text,
        workflow text NOT NULL, stands_alone boolean NOT NULL, status text NOT NULL, finish text, error text,
        started_at double precision NOT NULL, updated_at double precision NOT NULL, length bigint NOT NULL,
        owner bigint, epoch bigint NOT NULL, ticket bigint, is_ready boolean NOT NULL, wake_at double precision)""",
    "CREATE INDEX executions_held ON executions (owner, ticket) WHERE owner IS NOT NULL",
    "CREATE INDEX executions_ready ON executions (number) WHERE is_ready",
    "CREATE INDEX executions_asleep ON executions (wake_at) WHERE wake_at IS NOT NULL",
    "CREATE INDEX executions_below ON executions (root_id) WHERE parent_id IS NOT NULL",
    "CREATE INDEX executions_mapped ON executions (map_id, number) WHERE map_id IS NOT NULL",
    """CREATE TABLE chunks (
        execution bigint NOT NULL, position bigint NOT NULL, events [bytes] NOT NULL,
        PRIMARY KEY (execution, position))""",
    """CREATE TABLE inbox (
        number [serial], recipient text NOT NULL, key text NOT NULL, wakes boolean NOT NULL,
        is_retry boolean NOT NULL, event [bytes] NOT NULL, UNIQUE (recipient, key))""",
    "CREATE INDEX inbox_waking ON inbox (recipient) WHERE wakes",
    """CREATE TABLE pauses (
        number [serial], id text NOT NULL UNIQUE, execution_id text NOT NULL, root_id text NOT NULL,
        workflow text NOT NULL, path text NOT NULL, name text NOT NULL, state text NOT NULL,
        opened_at double precision NOT NULL, closes_at double precision,
        input [bytes] NOT NULL, answer_schema [bytes] NOT NULL)""",
    "CREATE INDEX pauses_open ON pauses (number) WHERE state = 'open'",
    "CREATE INDEX pauses_below ON pauses (root_id, number)",
    """CREATE TABLE spend (
        pool text NOT NULL, owner bigint NOT NULL, picos bigint NOT NULL, tokens bigint NOT NULL,
        calls bigint NOT NULL, estimated bigint NOT NULL, unpriced bigint NOT NULL, PRIMARY KEY (pool, owner))""",
    """CREATE TABLE holds (
        execution_id text NOT NULL, key text NOT NULL, pool text NOT NULL, line bigint NOT NULL,
        epoch bigint NOT NULL, picos bigint NOT NULL, tokens bigint NOT NULL, calls bigint NOT NULL,
        PRIMARY KEY (execution_id, key, pool))""",
    "CREATE INDEX holds_on ON holds (pool)",
    "CREATE TABLE rates (pool text PRIMARY KEY, level double precision NOT NULL, at double precision NOT NULL)",
)

_FORMAT_2 = (
    # Both hold JSON, and are NULL in a pause that was opened in format 1.
    "ALTER TABLE pauses ADD COLUMN refused_answer [bytes]",
    "ALTER TABLE pauses ADD COLUMN refusal [bytes]",
    # A pause that was answered in format 1 has no `answer`, and is listed by the time at which it was asked.
    "ALTER TABLE pauses ADD COLUMN answer [bytes]",
    "ALTER TABLE pauses ADD COLUMN answered_at double precision",
    "ALTER TABLE pauses ADD COLUMN answer_member text",
    "UPDATE pauses SET answered_at = opened_at WHERE state = 'answered'",
    # These two hold the columns that filters read, so that counting and filtering read no rows.
    "DROP INDEX pauses_open",
    "CREATE INDEX pauses_open ON pauses (number, workflow, name, closes_at, state) WHERE state = 'open'",
    "CREATE INDEX pauses_answered ON pauses (answered_at, number, workflow, name) WHERE state = 'answered'",
    # A process of format 1 that had the store open, but no lease yet, must not take executions that it would misread.
    "ALTER TABLE executions RENAME COLUMN ticket TO claim_ticket",
    # All three are NULL in an execution that was created in format 1. `tags` is a JSON object.
    "ALTER TABLE executions ADD COLUMN flow text",
    "ALTER TABLE executions ADD COLUMN tags text",
    "ALTER TABLE executions ADD COLUMN thread text",
    # How many exchanges its thread held when it left the queue.
    "ALTER TABLE executions ADD COLUMN thread_length bigint",
    "CREATE INDEX executions_in_thread ON executions (thread, number) WHERE thread IS NOT NULL",
    "CREATE TABLE execution_tags (tag text NOT NULL, number bigint NOT NULL, PRIMARY KEY (tag, number))",
    "CREATE TABLE pause_tags (tag text NOT NULL, number bigint NOT NULL, PRIMARY KEY (tag, number))",
    """CREATE TABLE tag_spend (
        name text NOT NULL, value text NOT NULL, day text NOT NULL, owner bigint NOT NULL, picos bigint NOT NULL,
        tokens bigint NOT NULL, calls bigint NOT NULL, estimated bigint NOT NULL, unpriced bigint NOT NULL,
        PRIMARY KEY (name, value, day, owner))""",
    "CREATE TABLE thread_queue (number [serial], thread text NOT NULL, execution_id text NOT NULL UNIQUE)",
    "CREATE INDEX thread_queue_of ON thread_queue (thread, number)",
    """CREATE TABLE exchanges (
        thread text NOT NULL, position bigint NOT NULL, data [bytes] NOT NULL, PRIMARY KEY (thread, position))""",
    "ALTER TABLE executions ADD COLUMN is_indexed boolean NOT NULL DEFAULT FALSE",
    "CREATE INDEX executions_unindexed ON executions (number) WHERE NOT is_indexed",
    "[text_index words]",
    "CREATE TABLE previews (execution bigint PRIMARY KEY, data [bytes] NOT NULL)",
    "CREATE TABLE map_inputs (map_id text PRIMARY KEY, at double precision NOT NULL, data [bytes] NOT NULL)",
    # The token channel. Its rows live for seconds.
    """CREATE TABLE subscriptions (
        listener text PRIMARY KEY, root_id text NOT NULL, expires_at double precision NOT NULL)""",
    """CREATE TABLE tokens (
        execution_id text NOT NULL, number bigint NOT NULL, root_id text NOT NULL, at double precision NOT NULL,
        data [bytes] NOT NULL)""",
    "CREATE INDEX tokens_of ON tokens (execution_id, number)",
    # Format 1 kept the spend of a map that was pruned.
    f"""DELETE FROM spend WHERE pool LIKE '{MAP_POOL_PREFIX}%'
        AND NOT EXISTS (SELECT 1 FROM executions WHERE map_id = substr(pool, {len(MAP_POOL_PREFIX) + 1}))""",
)

MIGRATIONS: tuple[tuple[str, ...], ...] = (_FORMAT_1, _FORMAT_2)
"""For each format, the statements that make it from the one before. Format 0 is an empty database."""


def migration_from(found: int, address: str) -> list[str]:
    """The statements that bring a store of format `found` up to date, to be run in one transaction."""
    if found > FORMAT_VERSION:
        raise StoreError(
            f"the store {address} has format {found}, which is newer than this version of Quoral reads "
            f"({FORMAT_VERSION}). Upgrade Quoral"
        )
    return [statement for migration in MIGRATIONS[found:] for statement in migration]


def in_use(found: int, address: str) -> StoreError:
    return StoreError(
        f"the store {address} has format {found}, and an earlier version of Quoral is using it. "
        f"Stop those processes; this version then migrates it to format {FORMAT_VERSION}"
    )


def foreign(address: str) -> StoreError:
    return StoreError(f"{address} is not a Quoral store: it holds another program's tables. Choose another address")
