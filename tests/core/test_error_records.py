import sys

import pytest
from msgspec import json

from quoral import QuorumNotReachedError, RecordedError, StepFailedError
from quoral.core.error_records import ErrorRecord, record_error
from quoral.core.redaction import redact


class CardDeclinedError(ValueError):
    built = 0

    def __init__(self, card, amount):
        super().__init__(f"{card} was declined")
        CardDeclinedError.built += 1
        self.amount = amount


def stored(error):
    return json.decode(json.encode(record_error(error)), type=ErrorRecord)


def test_an_error_keeps_its_class_details_and_cause_without_running_a_constructor():
    error = QuorumNotReachedError("too few", min=2, counted=1)
    error.__cause__ = CardDeclinedError("visa", 12)
    built = CardDeclinedError.built
    copy = stored(error).restore()
    assert (type(copy), str(copy), copy.min, copy.counted) == (QuorumNotReachedError, "too few", 2, 1)
    assert (type(copy.__cause__), copy.__cause__.amount, CardDeclinedError.built) == (CardDeclinedError, 12, built)


def test_a_record_that_names_an_unloaded_class_imports_nothing():
    copy = ErrorRecord(("this:Zen", "os:system"), "echo").restore()
    assert (type(copy), str(copy), "this" in sys.modules) == (RecordedError, "Zen: echo", False)


def test_matching_follows_subclasses_and_causes():
    error = StepFailedError("failed")
    error.__cause__ = CardDeclinedError("visa", 12)
    assert stored(error).find(ValueError).name == "CardDeclinedError"
    assert stored(error).find(KeyError) is None


@pytest.mark.parametrize(
    "error",
    [
        OSError(2, "gone"),
        KeyError("k"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        ExceptionGroup("g", [KeyError()]),
    ],
)
def test_an_error_with_an_unusual_constructor_still_restores(error):
    assert record_error(stored(error).restore()) == record_error(error)


def test_a_chain_of_causes_that_loops_is_cut():
    error = ValueError("again")
    error.__cause__ = error
    assert len(list(stored(error).chain())) < 20


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://app:hunter2-hunter2@db/x",
        "Authorization: Bearer hunter2-hunter2",
        "bad key sk-hunter2-hunter2",
        "host=db password=hunter2-hunter2",
        "from the environment: correct-hunter2-horse",
    ],
)
def test_secrets_are_masked(text, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "correct-hunter2-horse")
    assert "hunter2" not in redact(text)
    assert b"hunter2" not in json.encode(record_error(ValueError(text)))
