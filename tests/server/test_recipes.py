"""The recipes of docs/serving.md that need more than the page's runner: a real Celery worker, and IPython."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.doc_page import BLOCK

BLOCKS = list(BLOCK.finditer((Path(__file__).parents[2] / "docs" / "serving.md").read_text()))

PROJECT = """
from celery import Celery

celery = Celery(broker="filesystem://", include=["tasks"])
celery.conf.broker_transport_options = {"data_folder_in": "queue", "data_folder_out": "queue", "polling_interval": 0.05}
"""
VISITS = """
import json, time
from types import SimpleNamespace

from django.conf import settings
from django.test import RequestFactory

settings.configure()
import project, views

def visit(view, name, *arguments):
    request = RequestFactory().post("/", {"question": "Capital?"})
    request.user = SimpleNamespace(get_username=lambda: name)
    return json.loads(view(request, *arguments).content)

id = visit(views.ask, "ann")["id"]
while (seen := visit(views.status, "ann", id))["status"] != "finished":
    time.sleep(0.05)
print(seen["answer"], visit(views.status, "bob", id))
"""
CELLS = """
import asyncio, sys
from IPython.core.interactiveshell import InteractiveShell

async def main():
    shell = InteractiveShell.instance()
    first, again = [shell.run_cell(sys.argv[1]).result for _ in range(2)]
    print(again.output, first.events == again.events, "text/html" in shell.display_formatter.format(again)[0])

InteractiveShell.instance().display_formatter.active_types = ["text/html"]
asyncio.run(main())
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for block in BLOCKS:
        if block["title"]:
            (tmp_path / block["title"]).write_text(block["body"])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.delenv("QUORAL_STORE", raising=False)
    return tmp_path


def output_of(*arguments):
    done = subprocess.run([sys.executable, "-c", *arguments], capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.skipif(sys.platform == "win32", reason="Celery does not support Windows")
def test_a_django_view_gets_its_answer_from_a_forked_celery_worker(folder):
    (folder / "project.py").write_text(PROJECT)
    (folder / "queue").mkdir()
    options = ["--concurrency=1", "--without-mingle", "--without-gossip"]
    with subprocess.Popen([sys.executable, "-m", "celery", "-A", "project", "worker", *options]) as worker:
        try:
            assert output_of(VISITS) == "Paris {}"
        finally:
            worker.terminate()


def test_a_notebook_cell_runs_under_a_running_loop_and_repeats_nothing(folder):
    assert output_of(CELLS, BLOCKS[-1]["body"].strip()).splitlines()[-1] == "Paris True True"
