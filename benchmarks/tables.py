"""Runs the same rows through `quoral run --each` as JSON Lines and as CSV, each in a fresh process on SQLite.

    python -m benchmarks.tables [ROWS]

Without ROWS, it runs 100,000 and rewrites the table in the docs.
"""

import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.report import duration, figure, machine, publish, table

ROWS = 100_000
FLOW = """
from pydantic import BaseModel
from quoral import Workflow, action, start

class Ticket(BaseModel):
    ref: str
    text: str
    amount: float
    is_urgent: bool = False

class Label(BaseModel):
    team: str
    score: float

@action
async def label(ticket: Ticket) -> Label:
    return Label(team="billing" if ticket.amount > 500 else "support", score=len(ticket.text) / 100)

flow = Workflow("label", start(Ticket).to(label).finish(Label))
"""
WORDS = ["charged", "twice,", "parcel", "late", "refund", "the", "café", "order", '"urgent"', "please\n"]


def tickets(count: int) -> Iterator[dict[str, object]]:
    chance = random.Random(0)
    for number in range(count):
        text = " ".join(chance.choices(WORDS, k=20)).strip()
        yield {"ref": f"{number:07}", "text": text, "amount": chance.randrange(100_000) / 100, "is_urgent": number < 9}


def write(path: Path, count: int) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(ticket) + "\n" for ticket in tickets(count))
        else:
            writer = csv.DictWriter(file, ["ref", "text", "amount", "is_urgent"])
            writer.writeheader()
            writer.writerows(tickets(count))


def measure(suffix: str, count: int) -> tuple[float, float, float]:
    """Seconds, CPU seconds and peak memory in MiB, with input and output of the same kind."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "flow.py").write_text(FLOW)
        write(Path(folder, f"in{suffix}"), count)
        words = f"run flow.py --each in{suffix} --output out{suffix} --store sqlite:///tables.db".split()
        started = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, "-c", "from quoral.cli.main import main; main()", *words], cwd=folder
        ) as run:
            _, status, usage = os.wait4(run.pid, 0)
        taken = time.perf_counter() - started
    if status:
        raise SystemExit(f"the {suffix} batch failed")
    return taken, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    count = int(sys.argv[1]) if sys.argv[1:] else ROWS
    lines, sheet = measure(".jsonl", count), measure(".csv", count)
    rows = [
        [name, duration(taken), duration(cpu), figure(peak, "MiB")]
        for name, (taken, cpu, peak) in (("JSON Lines", lines), ("CSV", sheet))
    ]
    rows.append(["CSV / JSON Lines", *(f"{one / other:.2f}x" for one, other in zip(sheet, lines, strict=True))])
    text = table([f"{count:,} rows, in and out", "Time", "CPU time", "Peak memory"], rows)
    print(text)
    if not sys.argv[1:]:
        publish("tables", f"{text}\n\nMeasured on {machine()}.")


if __name__ == "__main__":
    main()
