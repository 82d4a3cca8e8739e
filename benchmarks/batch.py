"""Times a durable batch from the command line, three typed agents for each row, beside LangGraph and Inspect AI.

    python -m benchmarks.batch [ROWS [PEER]]

Without arguments, it rewrites the table in the docs.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

from benchmarks.peers.case import NO_TELEMETRY
from benchmarks.peers.common import BATCH_CONCURRENCY, MODEL, PANEL_WIDTH, TEXT, Item
from benchmarks.peers.model_server import model_server
from benchmarks.report import machine, publish, spread, table

ROWS = 2000
ROUNDS = 3
TARGET = 4
PROGRAMS = Path(__file__).with_name("batches")
COMMANDS = {
    "Quoral": "quoral run with_quoral.py --each {rows} --output {output} --model {model}@{url}",
    "LangGraph": "python with_langgraph.py {rows} {output} {url}",
    "Inspect AI": (
        "inspect eval with_inspect.py -T rows={rows} -T output={output} --model openai/{model} --model-base-url {url}"
        f" -M responses_api=false --max-samples {BATCH_CONCURRENCY} --max-connections {BATCH_CONCURRENCY * PANEL_WIDTH}"
        " --display none"
    ),
}


def once(peer: str, count: int) -> float:
    """The seconds that the whole command takes in an empty folder."""
    with tempfile.TemporaryDirectory(dir=os.environ.get("BENCH_DIR")) as folder, model_server() as url:
        shutil.copytree(PROGRAMS, folder, dirs_exist_ok=True)
        rows, output = Path(folder, "rows.jsonl"), Path(folder, "output.jsonl")
        rows.write_text("".join(f"{Item(n=number, text=TEXT).model_dump_json()}\n" for number in range(count)))
        program, *words = COMMANDS[peer].format(rows=rows, output=output, model=MODEL, url=url).split()
        paths = os.pathsep.join([str(PROGRAMS.parents[1]), os.environ.get("PYTHONPATH", "")])
        environment = os.environ | NO_TELEMETRY | {"OPENAI_API_KEY": "unused", "PYTHONPATH": paths}
        started = time.perf_counter()
        done = subprocess.run(
            [Path(sys.executable).with_name(program), *words], cwd=folder, env=environment, capture_output=True
        )
        taken = time.perf_counter() - started
        answers = [json.loads(line)["output"] for line in output.read_text().splitlines()] if output.exists() else []
        assert answers == [{"n": PANEL_WIDTH, "text": TEXT}] * count, (done.stdout + done.stderr).decode()
        return taken


def main() -> None:
    count, peers = int(sys.argv[1]) if sys.argv[1:] else ROWS, sys.argv[2:] or list(COMMANDS)
    rounds = [[once(peer, count) for peer in peers] for _ in range(1 if sys.argv[1:] else ROUNDS)]
    times = dict(zip(peers, zip(*rounds, strict=True), strict=True))
    ours = statistics.median(times[peers[0]])
    rows = [[peer, spread(taken), f"{statistics.median(taken) / ours:.1f}x"] for peer, taken in times.items()]
    figures = table([f"{count:,} rows", "Time", "As long as Quoral"], rows)
    print(figures)
    if not sys.argv[1:]:
        is_met = min(statistics.median(times[peer]) for peer in peers[1:]) >= TARGET * ours
        verdict = f"The target of {TARGET}x is {'met' if is_met else '**missed**'}."
        publish("batch", f"{figures}\n\n{verdict} Measured on {machine()}, with inspect-ai {version('inspect-ai')}.")


if __name__ == "__main__":
    main()
