import json
import os
import subprocess
import sys
from unittest.mock import patch

import pytest

from quoral.cli.main import main

PANEL = """
from typing import Literal

from pydantic import BaseModel
from quoral import *

class Score(BaseModel):
    score: int

legal = Agent("legal", input=str, output=list[Literal["ok", "no"]] | None, model="openai:gpt-6.1-terra")
critic = Agent('critic "<b>"', input=str, output=Score)
judge = ModelArbiter("judge", prompt="Judge.", criteria={legal: "Cites law", critic: "Is specific"})

@action
def report(text: str, scores: list[Score], verdicts: list[Literal["ok", "no"]] | None) -> int:
    return len(scores)

ARBITER = judge
panel = Workflow(
    "panel",
    start(str)
    .parallel(legal, critic.times(2))
    .accepted_by(ARBITER)
    .join_quorum_groups(group(legal, critic).priority(1).to(report).finish(int), deadline=minutes(1))
    .on_join_error(QuorumNotReachedError, finish(None, name="nothing")),
)
"""


@pytest.fixture
def quoral(tmp_path, monkeypatch, capsys):
    (tmp_path / "panel.py").write_text(PANEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for variable in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "QUORAL_MODEL"):
        monkeypatch.delenv(variable, raising=False)

    def run(*arguments, **environment):
        with patch.dict(os.environ, environment), pytest.raises(SystemExit) as stopped:
            main(arguments)
        for module in ("panel", "arbiters", "arbiters.in_range"):
            sys.modules.pop(module, None)
        return subprocess.CompletedProcess(arguments, stopped.value.code, *capsys.readouterr())

    return run


def test_check_prints_the_worst_case_and_needs_no_key(quoral):
    done = quoral("check", "panel.py")
    assert done.stdout == "panel: at most 6 model calls, or 12 with tool turns, repairs and retries\nno problems\n"
    assert done.returncode == 0


def test_check_lists_every_problem_and_fails(quoral, tmp_path):
    (tmp_path / "panel.py").write_text(PANEL.replace("text: str", "text: float").replace("critic).p", "report).p"))
    text, as_json = quoral("check", "panel.py"), quoral("check", "panel.py", "--json")
    report = json.loads(as_json.stdout)
    assert (text.returncode, as_json.returncode, report["ok"]) == (1, 1, False)
    assert [(one["code"], one["line"]) for one in report["diagnostics"]] == [("flow.quorum-impossible", 24)]
    assert "panel.py:24: [flow.quorum-impossible] panel/parallel/group-1: the group lists report" in text.stdout


def test_conventions_are_checked_only_when_asked(quoral):
    report = json.loads(quoral("check", "panel.py", "--style", "--json").stdout)
    assert [one["code"] for one in report["diagnostics"]] == ["name.kind-suffix"]
    assert report["workflows"][0]["worst_case"] == {"answers": 6, "calls": 12}


def test_check_models_names_each_use_that_could_not_run(quoral):
    report = json.loads(quoral("check", "panel.py", "--models", "--json").stdout)
    assert [one["code"] for one in report["diagnostics"]] == ["model.unusable"] * 3
    assert "OPENAI_API_KEY" in report["diagnostics"][0]["message"]
    ready = quoral("check", "panel.py", "--models", "--model", "openai:gpt-6.1-sol", OPENAI_API_KEY="unused")
    assert ready.returncode == 0
    assert (
        "  agents.legal: openai:gpt-6.1-terra\n" in ready.stdout
        and "  arbiters.judge: openai:gpt-6.1-sol\n" in ready.stdout
    )


def test_describe_prints_the_join_as_written_and_each_producer_with_its_counts(quoral):
    lines = [line.strip() for line in quoral("describe", "panel.py").stdout.splitlines()]
    assert 'join_quorum_groups(group(legal, critic "<b>").priority(1), deadline=seconds(60))' in lines
    assert 'scores: list[Score] <- critic "<b>" x1-2' in lines
    assert "verdicts: list[Literal['no', 'ok']] | None <- legal (optional)" in lines
    assert {"text: str <- start", "accepted_by(judge)", "arbiters.judge: the default model"} <= set(lines)


def test_describe_as_json_has_the_versions_and_the_tree(quoral):
    default, other = (
        json.loads(quoral("describe", "panel.py", "--json", *more).stdout) for more in ([], ["--model", "x:y"])
    )
    assert default["prompt_version"] == other["prompt_version"]
    assert default["model_version"] != other["model_version"]
    assert [part["role"] for part in default["starts"][0]["nodes"][0]["paths"]] == [
        "branch",
        "branch",
        "group",
        "handler",
    ]


def test_a_name_stays_text_in_a_mermaid_chart(quoral):
    chart = quoral("describe", "panel.py", "--format", "mermaid").stdout
    assert chart.startswith("flowchart TD\n") and "<b>" not in chart
    assert '["agent critic #34;#60;b#62;#34;"]' in chart
    assert '-.->|"on_join_error(QuorumNotReachedError)"|' in chart


def test_a_generated_arbiter_works_when_the_workflow_file_imports_it(quoral, tmp_path):
    assert quoral("generate", "arbiter", "in-range", "--workflow", "panel.py").returncode == 0
    attached = PANEL.replace("ARBITER = judge", "from arbiters.in_range import InRangeArbiter as ARBITER")
    (tmp_path / "panel.py").write_text(
        attached
        + """
if __name__ == "__main__":
    from quoral.testing import ScriptedModel
    app = App(store="memory", model=ScriptedModel({legal: None, critic: Score(score=1)}, default=None))
    print(app.execute_sync(panel, "deal").finish)
"""
    )
    assert subprocess.check_output([sys.executable, "panel.py"], text=True) == "int\n"
    assert quoral("check", "panel.py", "--style").returncode == 0
    assert "def from_critic_b(self, answer: Score) -> bool | Reject:" in (tmp_path / "arbiters/in_range.py").read_text()


def test_generate_never_overwrites_a_file(quoral, tmp_path):
    (tmp_path / "mine.py").write_text("mine")
    done = quoral("generate", "arbiter", "x", "--workflow", "panel.py", "--output", "mine.py")
    assert (done.returncode, (tmp_path / "mine.py").read_text()) == (2, "mine")
    assert "mine.py was not written: it exists already" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["../x"], "an arbiter's name is a letter"), (["x", "--agent", "z"], "The launches are: legal")],
)
def test_generate_refuses_a_bad_name_or_an_unknown_branch(quoral, tmp_path, arguments, message):
    assert message in quoral("generate", "arbiter", *arguments, "--workflow", "panel.py").stderr
    assert not (tmp_path / "arbiters").exists()
