"""Three-call votes a second through `quoral serve`, on SQLite against a loopback model (Linux).

    python -m benchmarks.serving [--seconds 60] [--clients 32] [--publish]

The server is held to one core. The clients and the model share the others.
"""

import argparse
import asyncio
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.peers.common import INSTRUCTIONS, MODEL, Item
from benchmarks.peers.model_server import model_server
from benchmarks.report import duration, figure, machine, publish, table
from quoral import Agent, Workflow, start

TOKEN = "benchmark"
WARM_UP_REQUESTS = 200
PARTS = 4

voter = Agent("voter", input=str, output=Item, instructions=INSTRUCTIONS)
vote = Workflow("vote", start(str).parallel(voter.times(3)).join_vote(key=lambda item: item.n, agree=3).finish(Item))

BODY = json.dumps({"model": "vote", "messages": [{"role": "user", "content": "Which item?"}]})
REQUEST = (
    f"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {TOKEN}\r\n"
    f"content-type: application/json\r\ncontent-length: {len(BODY)}\r\n\r\n{BODY}"
).encode()


async def load(port: int, clients: int, *, seconds: float = 0, requests: int = 0) -> list[float]:
    """Ask until both `seconds` and `requests` are reached, and give each request's latency."""
    latencies: list[float] = []
    until = time.perf_counter() + seconds

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (began := time.perf_counter()) < until or len(latencies) < requests:
            writer.write(REQUEST)
            head = await reader.readuntil(b"\r\n\r\n")
            reply = json.loads(await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1])))
            if reply.get("usage", {}).get("total_tokens") != 3 * 150:
                raise RuntimeError(f"not the answer of three calls: {reply}")
            latencies.append(time.perf_counter() - began)
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return latencies


def usage_of(pid: int) -> tuple[float, float]:
    """CPU seconds so far, and resident memory in MiB."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    cpu = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return cpu, int(fields[21]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def measure(pid: int, port: int, clients: int, seconds: float) -> str:
    asyncio.run(load(port, clients, requests=WARM_UP_REQUESTS))
    rows = []
    for part in range(1, PARTS + 1):
        cpu_before, began = usage_of(pid)[0], time.perf_counter()
        latencies = asyncio.run(load(port, clients, seconds=seconds / PARTS))
        taken, (cpu, memory) = time.perf_counter() - began, usage_of(pid)
        cuts, count = statistics.quantiles(latencies, n=100), len(latencies)
        times = map(duration, ((cpu - cpu_before) / count, cuts[49], cuts[98]))
        rows.append([duration(seconds * part / PARTS), figure(count / taken), *times, figure(memory, "MiB")])
    head = ["Until", "Votes a second", "CPU for each", "Median latency", "99th percentile", "Memory"]
    return f"{table(head, rows)}\n\n{clients} clients, on {machine()}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--publish", action="store_true", help="write the figures into docs/benchmarks.md")
    options = parser.parse_args()
    own_core, *others = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others or [own_core])
    with model_server() as url, tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:  # /tmp may not be a disk.
        command = [Path(sys.executable).with_name("quoral"), "serve", __file__, "--port", "0"]
        command += ["--store", f"sqlite:///{folder}/quoral.db", "--model", f"{MODEL}@{url}"]
        with subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            env=os.environ | {"QUORAL_API_TOKEN": TOKEN, "PYTHONPATH": str(Path(__file__).parents[1])},
            preexec_fn=lambda: os.sched_setaffinity(0, [own_core]),
        ) as server:
            try:
                port = int(re.search(rb":(\d+)/v1", server.stdout.readline())[1])
                report = measure(server.pid, port, options.clients, options.seconds)
            finally:
                server.terminate()
    print(report)
    if options.publish:
        publish("serving", report)


if __name__ == "__main__":
    main()
