import asyncio
import inspect
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest

from quoral import App, Handle, InputError, Question, StepFailedError, UsageError, Workflow, action, start

WHO = ContextVar("who", default="nobody")


@action
async def shout(text: str) -> str:
    if not text:
        raise ValueError("nothing to shout")
    return text.upper()


@action
def who(_: bool) -> str:
    return WHO.get()


shouting = Workflow("shouting", start(str).to(shout).finish(str))
asking = Workflow("asking", start(str).to(Question("go", input=str, output=bool)).to(who).finish(str))
telling = Workflow("telling", start(bool).to(who).finish(str))


@pytest.fixture(params=["memory", "sqlite"])
def app(request, tmp_path):
    return App(store="memory" if request.param == "memory" else f"sqlite:///{tmp_path}/q.db", workflows=[asking])


@pytest.mark.parametrize("kind", [App, Handle])
def test_every_call_has_a_blocking_form_and_documents_its_parameters(kind):
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        if (name == "__init__" and kind is App) or not name.startswith("_"):
            assert all(f"{each}:" in method.__doc__ for each in list(inspect.signature(method).parameters)[1:]), name
            assert name in ("handle", "__init__") or name.endswith("_sync") or hasattr(kind, f"{name}_sync")


def test_a_whole_conversation_needs_no_event_loop(app):
    handle = app.start_sync(asking, "now?", id="one")
    assert handle.result_sync().status == "paused"
    (pause,) = app.pauses_sync()
    with pytest.raises(InputError):
        app.answer_sync(pause.id, "perhaps")
    assert app.resume_sync(pause.id, True).result_sync().status == "finished"
    assert [event.data for event in app.handle("one").events_sync(after=None)] == list(app.get_sync("one").events)

    app.execute_sync(asking, "and now?", id="two")
    assert app.cancel_sync("two").status == "cancelled"
    with pytest.raises(StepFailedError, match="nothing to shout"):
        app.execute_sync(shouting, "")


def test_threads_share_one_app_and_each_keeps_its_context_variables(app):
    def call(name):
        WHO.set(name)
        return app.execute_sync(telling, True).output

    names = [str(number) for number in range(40)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, names)) == names


def test_a_started_execution_runs_on_between_calls_and_leaving_with_interrupts_it(app):
    began, go = threading.Event(), threading.Event()

    @action
    def wait(text: str) -> str:
        began.set()
        go.wait()
        return text

    flow = Workflow("waiting", start(str).to(wait).finish(str))
    with app:
        left = app.start_sync(flow, "a", id="left")
        began.wait()
    assert left.result_sync().status == "interrupted"
    handle = app.start_sync(flow, "b")
    assert app.get_sync(handle.id).status == "running"
    go.set()
    assert handle.result_sync().output == "b"


def test_a_batch_reads_its_inputs_in_the_callers_thread(app):
    rows = sqlite3.connect(":memory:").execute("VALUES ('a'), ('b'), ('c')")
    assert sorted(result.output for result in app.map_sync(shouting, (text for (text,) in rows))) == ["A", "B", "C"]


def test_leaving_a_blocking_loop_closes_the_app(app):
    for _ in app.map_sync(shouting, iter(lambda: "again", None), max_concurrency=2):
        break

    async def reopen():
        async with app:
            return (await app.execute(shouting, "a")).output

    assert asyncio.run(reopen()) == "A"


def test_a_thread_can_serve_until_another_stops_it(app):
    stop = threading.Event()
    (pause,) = app.execute_sync(asking, "now?", id="one").pauses
    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(app.serve_sync, stop=stop)
        try:
            app.answer_sync(pause.id, True)
            assert app.handle("one").result_sync().status == "finished"
        finally:
            stop.set()
        worker.result()


async def test_a_notebook_can_block_and_each_refusal_names_a_way_that_works(app):
    with pytest.raises(UsageError, match="execute_sync"):
        await app.execute(shouting, "a")
    assert app.execute_sync(shouting, "a").output == "A"
    with app, pytest.raises(UsageError, match="execute_sync"):
        await app.execute(shouting, "a")
    async with app:
        with pytest.raises(UsageError, match="async form, `execute`"):
            app.execute_sync(shouting, "a")
        assert (await asyncio.to_thread(app.execute_sync, shouting, "b")).output == "B"


@pytest.mark.parametrize("is_blocking", [False, True])
async def test_steps_after_an_answer_do_not_see_the_approvers_context_variables(app, is_blocking):
    (pause,) = app.execute_sync(asking, "now?").pauses
    WHO.set("approver")
    if is_blocking:
        assert app.resume_sync(pause.id, True).result_sync().output == "nobody"
    else:
        async with app:
            assert (await (await app.resume(pause.id, True)).result()).output == "nobody"


async def test_steps_after_a_child_is_cancelled_do_not_see_the_cancellers_context_variables(app):
    @action
    def report(_: list[str]) -> str:
        return WHO.get()

    flow = Workflow("both", start(str).parallel(asking, shout).join(failures="skip").to(report).finish(str))
    async with app:
        (pause,) = (await app.execute(flow, "a", id="one")).pauses
        WHO.set("canceller")
        await app.cancel(pause.execution_id)
        assert (await app.handle("one").result()).output == "nobody"


PROGRAM = """
import asyncio, os, signal, sys
from quoral import App, UsageError, Workflow, action, start

@action
async def work(text: str) -> str:
    if text == "ctrl-c":
        os.kill(os.getpid(), signal.SIGINT)
    if text in ("ctrl-c", "hang"):
        await asyncio.Future()
    return text

flow = Workflow("w", start(str).to(work).finish(str))
app = App(store="sqlite:///q.db")
"""


def run_program(text, folder):
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM + text], cwd=folder, capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_ctrl_c_and_the_end_of_a_script_interrupt_what_runs(tmp_path):
    program = """
try:
    app.execute_sync(flow, "ctrl-c", id="stopped")
except KeyboardInterrupt:
    print(app.get_sync("stopped").status)
app.start_sync(flow, "hang", id="left")
unfinished = app.map_sync(flow, ["a"] * 100)
next(unfinished)
"""
    assert run_program(program, tmp_path) == ["interrupted"]
    assert App(store=f"sqlite:///{tmp_path}/q.db").get_sync("left").events[-1].status == "interrupted"


def test_an_app_opened_before_a_fork_stores_the_work_of_every_process(tmp_path):
    program = """
import warnings
warnings.simplefilter("ignore", DeprecationWarning)
with app:
    app.execute_sync(flow, "a", id="before")
    children = []
    for child in "xy":
        if not (pid := os.fork()):
            try:
                asyncio.run(app.get("before"))
            except UsageError as error:
                os.write(1, f"{'forked' in str(error)} ".encode())
            for number in range(5):
                app.execute_sync(flow, "a", id=f"{child}{number}")
            sys.exit()
        children.append(pid)
    app.execute_sync(flow, "a", id="during")
    assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0]
    app.execute_sync(flow, "a", id="after")
"""
    assert run_program(program, tmp_path) == ["True", "True"]
    ids = ["before", "during", "after", *(f"{child}{number}" for child in "xy" for number in range(5))]
    with App(store=f"sqlite:///{tmp_path}/q.db") as app:
        assert {app.get_sync(id).status for id in ids} == {"finished"}
