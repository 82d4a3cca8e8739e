from pathlib import Path

import pytest

from tests.support.type_checkers import CHECKERS, assert_refuses_only_marked_lines


@pytest.mark.timeout(600)
@pytest.mark.parametrize("checker", CHECKERS)
def test_a_type_checker_infers_outputs_and_refuses_exactly_the_mistakes(checker):
    assert_refuses_only_marked_lines(checker, Path(__file__).with_name("typing_cases.py"))
