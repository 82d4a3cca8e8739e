"""Against any OpenAI-compatible server: `QUORAL_LIVE_MODEL=NAME@http://HOST:PORT/v1 pytest -m live`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from quoral import App

pytestmark = [pytest.mark.live, pytest.mark.timeout(600)]
PANEL = Path(__file__).parents[2] / "examples" / "panel.py"
CV = json.dumps({"cv": "Eight years of Python. Led a team of four."})
TRIES = 8


@pytest.fixture
def model():
    return os.environ.get("QUORAL_LIVE_MODEL") or pytest.fail("set QUORAL_LIVE_MODEL to NAME@http://HOST:PORT/v1")


async def test_the_panel_example_runs_unchanged_and_cuts_off_the_loser(model, tmp_path):
    store = f"sqlite:///{tmp_path}/q.db"
    command = [
        Path(sys.executable).with_name("quoral"),
        "run",
        PANEL,
        "--model",
        model,
        "--store",
        store,
        "--input",
        CV,
    ]
    # A small model may score out of range, and three answers may arrive together. Neither shows a cancelled call.
    for attempt in map(str, range(TRIES)):
        done = subprocess.run([*command, "--id", attempt], capture_output=True, text=True, cwd=tmp_path)
        assert "Traceback" not in done.stderr and "scripted" not in done.stderr
        async with App(store=store) as app:
            result = await app.get(attempt)
        losers = [branch for branch in result.launches[0].branches if branch.status == "cancelled"]
        if result.status == "finished" and losers and losers[0].spend.is_estimated:
            assert done.returncode == 0
            assert 1 <= json.loads(done.stdout)["mean"] <= 10
            assert result.spend.output_tokens > 0
            return
    pytest.fail(f"no run of {TRIES} reached its quorum with a call still open. The last said:\n{done.stderr}")
