"""Runs mypy or pyright on a file of cases, in which a line that ends in `# refused` must be an error."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CHECKERS = ["mypy", pytest.param("pyright", marks=pytest.mark.pyright)]
OPTIONS = {"mypy": [], "pyright": ["--pythonpath", sys.executable]}


def assert_refuses_only_marked_lines(checker, cases):
    environment = {**os.environ, "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}  # Or it looks for a newer version of itself.
    command = [sys.executable, "-m", checker, *OPTIONS[checker], str(cases)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment, check=False)
    refused = {int(line) for line in re.findall(rf"{re.escape(cases.name)}:(\d+)(?::\d+ -|:) error", done.stdout)}
    marked = {number for number, line in enumerate(cases.read_text().splitlines(), 1) if line.endswith("# refused")}
    assert refused == marked, done.stdout + done.stderr
