import re
import subprocess
import sys
from pathlib import Path

import pytest

CASES = Path(__file__).with_name("typing_cases.py")
ROOT = CASES.parents[2]
CHECKERS = {"mypy": [], "pyright": ["--pythonpath", sys.executable]}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("checker", CHECKERS)
def test_a_type_checker_infers_outputs_and_refuses_exactly_the_mistakes(checker, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # Or it asks the package index for a newer version.
    command = [sys.executable, "-m", checker, *CHECKERS[checker], str(CASES)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=False)
    refused = {int(line) for line in re.findall(r"typing_cases\.py:(\d+)(?::\d+ -|:) error", done.stdout)}
    marked = {number for number, line in enumerate(CASES.read_text().splitlines(), 1) if line.endswith("# refused")}
    assert refused == marked, done.stdout + done.stderr
