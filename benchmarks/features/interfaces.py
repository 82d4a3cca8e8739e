"""The three ways to run a workflow, behind the same calls. Each is on the SQLite store of one folder."""

import asyncio
import json
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from benchmarks.features import flows
from quoral import App, Budget, Workflow

AT_ONCE = 32
TOKEN = "benchmark"
QUORAL = [str(Path(sys.executable).with_name("quoral"))]


class Interface:
    """`app` is for preparing and checking a job. An input is JSON data, and a `budget` is a dict."""

    name: str

    def __init__(self, folder: Path, stack: AsyncExitStack) -> None:
        self.folder, self.stack = folder, stack
        self.address = f"sqlite:///{folder}/quoral.db"
        self.app = App(store=self.address, **flows.app_options)
        self.environment = os.environ | {
            "QUORAL_STORE": self.address,
            "QUORAL_API_TOKEN": TOKEN,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.getenv("PYTHONPATH")])),
        }
        self.code = flows
        """The module whose workflows run."""

    async def start(self) -> None:
        """Called once the job is prepared."""

    async def execute(self, workflow: str, value: object, **options: Any) -> Any:
        """Gives the output."""
        raise NotImplementedError

    async def map(self, workflow: str, values: Iterable[object], **options: Any) -> list[Any]:
        """Gives the outputs, in any order."""
        raise NotImplementedError

    def write_lines(self, name: str, rows: Iterable[object]) -> str:
        (self.folder / name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        return str(self.folder / name)


class Library(Interface):
    name = "Library"

    async def execute(self, workflow: str, value: object, **options: Any) -> Any:
        return (await self.app.execute(self._workflow(workflow), value, **self._typed(**options))).output

    async def map(self, workflow: str, values: Iterable[object], **options: Any) -> list[Any]:
        return [row.output async for row in self.app.map(self._workflow(workflow), values, **self._typed(**options))]

    async def follow(self, workflow: str, value: object, *, id: str) -> AsyncIterator[tuple[str, str | None]]:
        """Starts an execution, and gives each event's type, with the text of a token."""
        async for event in (await self.app.start(self._workflow(workflow), value, id=id)).events():
            yield event.type, event.data.text if event.type == "token" else None

    def _workflow(self, name: str) -> Workflow:
        return getattr(self.code, name)

    def _typed(self, budget: dict[str, Any] | None = None, **options: Any) -> dict[str, Any]:
        return options | {"budget": budget and Budget(**budget)}


class Command(Interface):
    name = "Command"

    async def execute(self, workflow: str, value: object, **options: Any) -> Any:
        source = self.write_lines("input.json", [value])
        return json.loads(self.quoral("run", self.target(workflow), "--input-file", source, *self._flags(**options)))

    async def map(self, workflow: str, values: Iterable[object], **options: Any) -> list[Any]:
        source = self.write_lines("rows.jsonl", values)
        lines = self.quoral("run", self.target(workflow), "--each", source, *self._flags(**options)).splitlines()
        return [json.loads(line)["output"] for line in lines]

    def target(self, workflow: str) -> str:
        return f"{self.code.__file__}:{workflow}"

    def quoral(self, *words: str, exit_code: int = 0) -> str:
        """Gives what the command printed."""
        done = subprocess.run([*QUORAL, *words], cwd=self.folder, env=self.environment, capture_output=True, text=True)
        assert done.returncode == exit_code, done.stderr
        return done.stdout

    def _flags(self, **options: Any) -> list[str]:
        flags = [f"--tag={name}={value}" for name, value in options.pop("tags", {}).items()]
        if budget := options.pop("budget", None):
            flags += [f"--max-usd={budget['usd']}", f"--budget-key={budget['key']}", f"--budget-per={budget['per']}"]
        if on_change := options.pop("on_change", None):
            flags.append(f"--{on_change}")
        return flags + [f"--{name}={value}" for name, value in options.items()]


class Http(Interface):
    """A `quoral serve` of its own. The client is a bare one, since it shares the machine."""

    name = "HTTP"

    async def start(self) -> None:
        command = [*QUORAL, "serve", self.code.__file__, "--port", "0", "--max-body-bytes", str(2**26)]
        self.server = self.stack.enter_context(
            subprocess.Popen(command, env=self.environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        )
        self.stack.callback(self.server.terminate)
        self._port = int(self.server.stdout.readline().rpartition(b":")[2].partition(b"/")[0])

    async def execute(self, workflow: str, value: object, **options: Any) -> Any:
        body = {"input": value, "wait": True, **options}
        return (await self.request(f"/v1/workflows/{workflow}/executions", body))["output"]

    async def map(self, workflow: str, values: Iterable[object], *, id: str, **options: Any) -> list[Any]:
        return await concurrently(lambda value: self.execute(workflow, value, **options), values)

    async def follow(self, workflow: str, value: object, *, id: str) -> AsyncIterator[tuple[str, str | None]]:
        await self.request(f"/v1/workflows/{workflow}/executions", {"input": value, "id": id})
        async for line in self.lines(f"/v1/executions/{id}/events"):
            if line.startswith(b"data:"):
                event = json.loads(line.removeprefix(b"data:"))
                yield event["type"], event["data"].get("text")

    async def request(self, path: str, body: object = None) -> Any:
        """A POST if there is a body."""
        return json.loads(b"".join([line async for line in self.lines(path, body)]))

    async def lines(self, path: str, body: object = None) -> AsyncIterator[bytes]:
        """HTTP/1.0 has no chunks, so the reply is all that comes after its head."""
        method, data = ("GET", b"") if body is None else ("POST", json.dumps(body).encode())
        head = f"{method} {path} HTTP/1.0\r\nhost: localhost\r\nauthorization: Bearer {TOKEN}\r\n"
        head += f"content-type: application/json\r\ncontent-length: {len(data)}\r\n\r\n"
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port, limit=2**26)
        try:
            writer.write(head.encode() + data)
            status = (await reader.readuntil(b"\r\n\r\n")).split()[1]
            assert status.startswith(b"2"), await reader.read()
            async for line in reader:
                yield line
        finally:
            writer.close()


async def concurrently(call: Callable[[Any], Awaitable[Any]], values: Iterable[object]) -> list[Any]:
    """As many at once as a batch runs."""
    waiting = iter(values)

    async def lane() -> list[Any]:
        return [await call(value) for value in waiting]

    return [outcome for outcomes in await asyncio.gather(*(lane() for _ in range(AT_ONCE))) for outcome in outcomes]
