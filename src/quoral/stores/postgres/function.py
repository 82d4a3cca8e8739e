"""Operations as one temporary function, so that a whole batch is one statement and one round trip.

The server commits it without hearing from the client again, so a frozen client holds no lock. The function
locks pools and then executions, each in sorted order, so that batches do not deadlock. It keeps a receipt
of each owner's last batch, which makes it safe to send a batch again when its answer was lost.
"""

from typing import Any, get_args

from msgspec.json import encode
from msgspec.structs import astuple, fields

from quoral.stores.sql.database import PARAMETER, RejectedError, expand
from quoral.stores.sql.operations import CODES, Append, OnExecution, OnPool, Operation, body_of

CLOCK = "date_part('epoch', statement_timestamp())"
GRACE_SECONDS = 2
"""Long enough for a healthy owner to connect again and renew its lease."""
RESTART_GRACE_SECONDS = 3
"""No lease counts as expired this soon after the server is back: its owner has had no chance to renew it."""
_BACK_SINCE = "(SELECT greatest(at, date_part('epoch', pg_postmaster_start_time())) FROM recovery)"
"""NULL from a crash or failover until the first owner has connected, however long the recovery took."""

MACROS = {
    "now": f"(SELECT CASE WHEN {CLOCK} > {_BACK_SINCE} + {RESTART_GRACE_SECONDS} THEN {CLOCK} ELSE 0 END)",
    "least": "least({})",
    "greatest": "greatest({})",
    "in": "= ANY (ARRAY({}))",
    "items": "SELECT jsonb_array_elements_text(CAST({} AS jsonb))",
    "tags": "SELECT key || '=' || value AS tag FROM jsonb_each_text(CAST({} AS jsonb))",
    "text_index": "CREATE TABLE {0} (rowid bigint PRIMARY KEY, terms tsvector); CREATE INDEX ON {0} USING gin (terms)",
    "compact": "NULL",  # Autovacuum does it.
    "terms": "array_to_tsvector(string_to_array({}, ' '))",
    "matching": """SELECT rowid FROM words
        WHERE terms @@ (SELECT CAST(replace(replace({}, '*', ':*'), ' ', ' & ') AS tsquery))""",
    # IS TRUE keeps the planner from a join, which would test the words of each execution in turn.
    "matches": "(number IN ([matching {}])) IS TRUE",
    "skip_locked": "FOR UPDATE SKIP LOCKED",
    "serial": "bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
    "bytes": "bytea",
}
MAX_BATCH_BYTES = 900 * 2**20
"""The server drops a connection that sends a gigabyte at once."""
GUARD_FAILED = "QU001"
CALL = "SELECT pg_temp.apply($1, $2, $3, $4, $5, $6, $7)"

_GUARD = f"IF NOT FOUND THEN RAISE 'a stale write was refused' USING ERRCODE = '{GUARD_FAILED}'; END IF"
_ANSWER = """FOR _answer IN SELECT jsonb_build_array(:ticket, {}) FROM {}
    LOOP _answers := array_append(_answers, _answer); END LOOP"""
_REVIVE = f"UPDATE owners SET expires_at = {CLOCK} + {GRACE_SECONDS} WHERE id = _owner AND expires_at < {CLOCK}"
"""Comes before whatever reads leases. An owner that was frozen would otherwise find its own executions abandoned."""
_TYPES = {str: "text", int: "bigint", float: "double precision", bool: "boolean"}
_BLOBS = {kind: [at for at, field in enumerate(fields(kind), 1) if field.type is bytes] for kind in CODES}


def definition(channel: str) -> str:
    cases = "\n".join(f"WHEN {code} THEN {_body(kind)}" for kind, code in CODES.items())
    return f"""
    CREATE OR REPLACE FUNCTION pg_temp.apply(
        _owner bigint, _batch bigint, _topics text, _operations jsonb, _blobs bytea, _pools text[], _ids text[]
    ) RETURNS jsonb LANGUAGE plpgsql AS $body$
    DECLARE _op jsonb; _answer jsonb; _answers jsonb[];
    BEGIN
        UPDATE receipts SET batch = _batch, answers = '[]' WHERE owner = _owner AND batch < _batch;
        IF NOT FOUND THEN
            INSERT INTO receipts VALUES (_owner, _batch, '[]')
            ON CONFLICT (owner) DO UPDATE SET batch = _batch, answers = '[]' WHERE receipts.batch < _batch;
            IF NOT FOUND THEN RETURN (SELECT answers FROM receipts WHERE owner = _owner); END IF;
        END IF;
        IF _pools IS NOT NULL THEN
            PERFORM pg_advisory_xact_lock(hashtext('{channel}'), hash)
            FROM (SELECT DISTINCT hashtext(pool) AS hash FROM unnest(_pools) AS pool ORDER BY 1) AS hashes;
        END IF;
        IF _ids IS NOT NULL THEN PERFORM FROM executions WHERE id = ANY (_ids) ORDER BY id FOR UPDATE; END IF;
        FOR _at IN 0 .. jsonb_array_length(_operations) - 1 LOOP
            _op := _operations -> _at;
            CASE (_op -> 0)::integer {cases} END CASE;
        END LOOP;
        IF _topics <> '' THEN PERFORM pg_notify('{channel}', _owner || ' ' || _topics); END IF;
        IF _answers IS NULL THEN RETURN '[]'; END IF;
        UPDATE receipts SET answers = to_jsonb(_answers) WHERE owner = _owner;
        RETURN to_jsonb(_answers);
    END $body$"""


def arguments(operations: list[Operation]) -> tuple[str, bytes, list[str] | None, list[str] | None]:
    """The operations as JSON, the bytes that they point into, and the pools and executions to lock, if any."""
    rows, blobs, size = [], [], 0
    pools, ids = set(), set()
    for operation in operations:
        if isinstance(operation, OnExecution):
            ids.add(operation.id)
        elif isinstance(operation, OnPool):
            pools.add(operation.pool)
        row: list[Any] = [CODES[kind := type(operation)], *astuple(operation)]
        for at in _BLOBS[kind]:
            blobs.append(blob := row[at])
            row[at] = size + 1, len(blob)
            size += len(blob)
        rows.append(row)
    if size > MAX_BATCH_BYTES:
        raise RejectedError(f"a write of {size:,} bytes is more than PostgreSQL takes at once")
    if len(ids) == 1 and not pools and isinstance(operations[0], Append):
        ids.clear()  # Its first statement locks the row.
    return encode(rows).decode(), b"".join(blobs), list(pools) or None, list(ids) or None


def _body(kind: type[Operation]) -> str:
    values = {field.name: _value(at, field.type) for at, field in enumerate(fields(kind), 1)} | {"owner": "_owner"}
    body = body_of(kind, guard=_GUARD, answer=_ANSWER)
    if "[now]" in body:
        body = f"{_REVIVE}; {body}"
    return PARAMETER.sub(lambda found: values[found[1]], expand(body, MACROS)) + ";"


def _value(at: int, annotation: type) -> str:
    if annotation is bytes:
        return f"substring(_blobs FROM (_op -> {at} -> 0)::integer FOR (_op -> {at} -> 1)::integer)"
    return f"(_op ->> {at})::{_TYPES[(get_args(annotation) or (annotation,))[0]]}"
