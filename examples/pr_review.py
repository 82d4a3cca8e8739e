"""A pull-request review behind FastAPI, with streamed events.

The diff is split by file. Three reviewers with tools look at each file, and two are enough. Their findings are
merged, and a person approves the report.

    python examples/pr_review.py                 # one review, through the API
    uvicorn pr_review:api --app-dir examples     # serve it
"""

import asyncio
import json
import re
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx2
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel

from quoral import (
    Agent,
    App,
    Budget,
    Context,
    NotFoundError,
    Question,
    ToolError,
    UsageError,
    Workflow,
    action,
    minutes,
    parallel,
    seconds,
    start,
)
from quoral.testing import CallTool, Reply, ScriptedModel, ScriptedRequest


class PullRequest(BaseModel):
    diff: str


class FileDiff(BaseModel):
    path: str
    patch: str


class Review(BaseModel):
    findings: list[str]


class FileReport(BaseModel):
    path: str
    findings: list[str]


class Report(BaseModel):
    files: list[FileReport]


class Decision(BaseModel):
    is_approved: bool


def read_file(path: str, ctx: Context[dict[str, str]]) -> str:
    """Read a file of the repository as it was before the change."""
    if path not in ctx.deps:
        raise ToolError(f"There is no file {path}.")
    return ctx.deps[path]


def reviewer(concern: str) -> Agent:
    instructions = f"Review this change for {concern} only. Read the file first. List concrete findings, or none."
    return Agent(concern, input=FileDiff, output=Review, instructions=instructions, tools=[read_file])


@action
def split(pull_request: PullRequest) -> list[FileDiff]:
    files = re.finditer(r"^diff --git a/.* b/(.*?)\r?\n((?:(?!diff --git ).*\n?)*)", pull_request.diff, re.MULTILINE)
    return [FileDiff(path=file[1], patch=file[2]) for file in files]


@action
def combine(file: FileDiff, reviews: list[Review]) -> FileReport:
    return FileReport(path=file.path, findings=sorted({finding for review in reviews for finding in review.findings}))


@action
def merge(files: list[FileReport]) -> Report:
    return Report(files=[file for file in files if file.findings])


@action
def publish(report: Report, decision: Decision) -> str:
    lines = (f"{file.path}: {finding}" for file in report.files for finding in file.findings)
    return "\n".join(lines) if decision.is_approved else "Withheld."


review_file = (
    parallel(reviewer("correctness"), reviewer("security"), reviewer("style"))
    .join_quorum(min=2, deadline=minutes(2))
    .to(combine)
)
pr_review = Workflow(
    "pr-review",
    start(PullRequest)
    .to(split)
    .for_each(review_file, max_concurrency=8)
    .join()
    .to(merge)
    .to(Question("approve", input=Report, output=Decision))
    .to(publish)
    .finish(str),
    budget=Budget(calls=500),
)

REPOSITORY = {"db.py": "def find(name): ...", "page.py": "def last(items): ..."}
DIFF = """\
diff --git a/db.py b/db.py
+    return run(f"select * from users where name = '{name}'")
diff --git a/page.py b/page.py
+    return items[len(items)]
"""
FINDINGS = {("security", "db.py"): ["SQL injection through name"], ("correctness", "page.py"): ["Index out of range"]}


def scripted_review(request: ScriptedRequest) -> CallTool | Reply:
    if not request.tool_results:
        return CallTool("read_file", path=request.input.path)
    review = Review(findings=FINDINGS.get((request.name, request.input.path), []))
    return Reply(review, delay=seconds(60 if request.name == "style" else 0.05))


app = App(model=ScriptedModel(default=scripted_review).unless_configured(), workflows=[pr_review], deps=REPOSITORY)


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with app:
        yield


api = FastAPI(lifespan=lifespan)


@api.exception_handler(UsageError)
async def refuse(_: Request, error: UsageError) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 404 if isinstance(error, NotFoundError) else 409)


@api.post("/reviews")
async def begin(pull_request: PullRequest) -> dict[str, str]:
    return {"id": (await app.start(pr_review, pull_request)).id}


@api.get("/reviews/{id}/events")
async def follow(id: str) -> StreamingResponse:
    """Server-sent events, until the review waits for approval or ends. It goes on if the client leaves."""
    await app.get(id)
    events = (f"data: {event.to_json()}\n\n" async for event in app.handle(id).events())
    return StreamingResponse(events, media_type="text/event-stream")


@api.get("/reviews/{id}")
async def status(id: str) -> dict[str, object]:
    result = await app.get(id)
    return {"status": result.status, "pauses": [{"id": pause.id, "report": pause.input} for pause in result.pauses]}


@api.post("/approvals/{pause_id:path}")
async def approve(pause_id: str, decision: Decision) -> dict[str, str]:
    handle = await app.resume(pause_id, decision)
    return {"comment": (await handle.result()).output}


async def main() -> None:
    async with lifespan(api), httpx2.AsyncClient(transport=httpx2.ASGITransport(api), base_url="http://demo") as client:
        review = f"/reviews/{(await client.post('/reviews', json={'diff': DIFF})).json()['id']}"
        async with client.stream("GET", f"{review}/events") as stream:
            events = [json.loads(line.removeprefix("data: ")) async for line in stream.aiter_lines() if line]
        print("joins decided:", Counter(event["type"] for event in events)["join_decided"])
        waiting = (await client.get(review)).json()
        print("status:", waiting["status"])
        approved = await client.post(f"/approvals/{waiting['pauses'][0]['id']}", json={"is_approved": True})
        print(approved.json()["comment"])


if __name__ == "__main__":
    asyncio.run(main())
