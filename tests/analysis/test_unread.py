from typing import Literal

import pytest

from quoral import Question, Vote, Workflow, action, arbiter, case_of, start, to
from quoral.analysis.unread import unread_questions

approve, confirm = Question("approve", input=str, output=bool), Question("confirm", input=str, output=bool)


@action
def pay(order: str) -> int:
    return 1


@action
def settle(is_approved: bool) -> int:
    return 1


@action
def count(answers: list[bool]) -> int:
    return 1


@action
def read_vote(vote: Vote[bool]) -> int:
    return 1


@arbiter
def agrees(answer: bool) -> bool:
    return answer


ASKED, BOTH = start(str).to(approve), start(str).parallel(approve, confirm)
APPROVAL = Workflow("approval", ASKED.finish(bool))
NESTED = Workflow("nested", start(str).to(APPROVAL).finish(bool))
SETTLED = Workflow("settled", ASKED.to(settle).finish(bool))
DROPPED = Workflow("dropped", ASKED.finish(str))


@pytest.mark.parametrize(
    ("path", "unread"),
    [
        (ASKED.to(pay), ["approve"]),
        (ASKED.to(settle), []),
        (ASKED.to(confirm).to(settle), ["approve"]),
        (ASKED.to(settle).to(confirm).to(pay), ["confirm"]),
        (ASKED.loop(to(settle).to(confirm), max_iterations=2), []),
        (ASKED.switch(case_of(Literal[True]).to(pay), case_of(Literal[False]).finish(str)), []),
        (BOTH.join().to(pay), ["approve", "confirm"]),
        (BOTH.join().to(count), []),
        (BOTH.accepted_by(agrees).join_quorum(min=2).to(pay), []),
        (BOTH.join_vote().to(pay), ["approve", "confirm"]),
        (BOTH.join_vote().to(read_vote), []),
        (BOTH.join_vote().to(settle), []),
        (BOTH.join_vote(key=lambda answer: answer).to(pay), ["approve", "confirm"]),
        (start(str).to(APPROVAL).to(pay), ["approval"]),
        (start(str).to(APPROVAL).to(settle), []),
        (start(str).to(NESTED).to(pay), ["nested"]),
        (start(str).to(SETTLED).to(pay), []),
        (start(str).to(DROPPED).to(pay), []),  # The child has its own warning.
    ],
)
def test_a_question_whose_answer_changes_nothing_is_found(path, unread):
    warnings = unread_questions(Workflow("flow", path.finish(int)).plan)
    assert [warning.path.rpartition("/")[2] for warning in warnings] == unread
