"""Measures Quoral beside its peers, back to back, and rewrites the table and chart in the docs.

    python -m benchmarks.compare [WORDS]

With WORDS, it runs only the rows whose title holds them, and writes nothing.
"""

import sqlite3
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from html import escape
from importlib.metadata import version
from math import log10

from benchmarks.peers.case import CAP_SECONDS, run_case
from benchmarks.peers.common import AGENT_CALLS, CHAIN_STEPS, PANEL_RUNS, Case
from benchmarks.report import DOCS, duration, figure, machine, publish, table
from tests.support.servers import Postgres, shared

NAMES = {
    "pydantic-graph": "pydantic-graph",
    "agent-framework": "Agent Framework",
    "langgraph": "LangGraph",
    "dbos": "DBOS",
    "openai-agents": "OpenAI Agents SDK",
    "langchain": "LangChain",
}
PACKAGES = """pydantic-graph agent-framework-core langgraph langgraph-checkpoint-sqlite langgraph-checkpoint-postgres
    dbos openai-agents langchain openai pydantic-ai-slim pydantic"""
IN_MEMORY = ("pydantic-graph", "agent-framework", "langgraph")
STORES = {"none": "In memory", "sqlite": "SQLite", "postgres": "PostgreSQL"}
TARGETS = {"none": (10, 10, 6), "sqlite": (5, 30, 30), "postgres": (4, 25, 25)}
"""For the chain, the fan-outs and the panels."""
BASELINE_IMPORT = "from pydantic import BaseModel\nclass M(BaseModel):\n    x: int"
FIRST_USE = f"from quoral import Agent, App, Workflow, action, start\n{BASELINE_IMPORT}"
CALLERS = ("quoral", "openai-sdk", "openai-agents", "langchain")
CALL_ROUNDS = 3


@cache
def measured(case: Case) -> dict | None:
    return measured_in_turns(case.workload)[case.peer] if case.workload.startswith("call") else run_case(case)


@cache
def measured_in_turns(workload: str) -> dict[str, dict]:
    """A difference of two times doubles the noise, so the callers take turns, and each one's median round counts."""
    rounds = [[run_case(Case(peer, workload, "none")) for peer in CALLERS] for _ in range(CALL_ROUNDS)]
    by_peer = (sorted(reports, key=lambda report: report["cpu_seconds"]) for reports in zip(*rounds, strict=True))
    return {reports[0]["peer"]: reports[CALL_ROUNDS // 2] for reports in by_peer}


@dataclass(frozen=True)
class Row:
    title: str
    ours: str
    theirs: str
    outcome: str
    target: str
    is_met: bool
    ratio: float | None = None
    """How many times faster Quoral is, for the chart."""

    def cells(self) -> list[str]:
        verdict = "met" if self.is_met else "**missed**"
        return [self.title, self.ours, self.theirs, self.outcome, self.target, verdict]


def race(
    case: Case,
    peers: tuple[str, ...],
    target: float,
    cost: Callable[[dict], float],
    show: Callable[[float], str],
    title: str,
) -> Row:
    """Compare a cost, of which less is better, with the best peer's."""
    ours = cost(measured(case))
    reports = {peer: measured(replace(case, peer=peer)) for peer in peers}
    costs = {peer: cost(report) for peer, report in reports.items() if report}
    shown = (f"{NAMES[peer]} {show(costs[peer]) if peer in costs else f'over {CAP_SECONDS} s'}" for peer in peers)
    ratio = min(costs.values()) / ours
    is_timed = target > 1
    wanted = f"{target:g}x" if is_timed else "lower"
    best, worst = (show(cost(measured(case) | extreme)) for extreme in measured(case)["extremes"])
    with_range = f"{show(ours)} ({best} to {worst})" if best != worst else show(ours)
    return Row(
        title, with_range, ", ".join(shown), f"{ratio:.1f}x", wanted, ratio >= target, ratio if is_timed else None
    )


def wall(report: dict) -> float:
    return report["seconds"]


def above_sdk(workload: str, report: dict) -> float:
    floor = measured(Case("openai-sdk", workload, "none"))["cpu_seconds"]
    return (report["cpu_seconds"] - floor) / AGENT_CALLS


def handover(store: str, limit: float, title: str) -> Row:
    floor = measured(Case("asyncio", "quorum", "none"))["handover"]
    ours = measured(Case("quoral", "quorum", store))["handover"]
    extra = ours - floor
    wanted = f"within {limit * 1e3:g} ms"
    return Row(title, duration(ours), f"plain asyncio {duration(floor)}", f"+{duration(extra)}", wanted, extra <= limit)


def importing(code: str, limit: float, title: str) -> Row:
    def once(source: str) -> float:
        started = time.perf_counter()
        subprocess.run([sys.executable, "-c", source], check=True)
        return time.perf_counter() - started

    pairs = [(once(code), once(BASELINE_IMPORT)) for _ in range(21)]
    ours, floor = (statistics.median(times) for times in zip(*pairs, strict=True))
    wanted, is_met = f"within {limit:g}x", ours / floor <= limit
    return Row(
        title,
        duration(ours),
        f"Pydantic with one model {duration(floor)}",
        f"{ours / floor:.2f}x as long",
        wanted,
        is_met,
    )


def rows() -> Iterator[tuple[str, Callable[[str], Row]]]:
    for store, where in STORES.items():
        peers, (step, wide, panels) = IN_MEMORY if store == "none" else ("langgraph", "dbos"), TARGETS[store]
        chain, panel = Case("quoral", "chain", store), Case("quoral", "panel", store)
        yield (
            f"{where}: chain of 100, a step",
            partial(race, chain, peers, step, wall, lambda s: figure(s / CHAIN_STEPS * 1e6, "µs")),
        )
        for width in (1000, 10_000):
            yield (
                f"{where}: fan-out of {width:,}",
                partial(race, Case("quoral", "fanout", store, width), peers, wide, wall, duration),
            )
        yield f"{where}: panels a second", partial(race, panel, peers, panels, wall, lambda s: figure(PANEL_RUNS / s))
    for store, limit in (("none", 0.001), ("sqlite", 0.003)):
        yield f"{STORES[store]}: deciding answer to next step", partial(handover, store, limit)
    for workload, how, target in (
        ("call", "not streamed", 2),
        ("call-streamed", "to a listener in a burst", 3),
        ("call-paced", "to a listener token by token", 3),
    ):
        case, peers = Case("quoral", workload, "none"), ("openai-agents", "langchain")
        yield (
            f"Agent call, {how}: CPU above the bare SDK",
            partial(race, case, peers, target, partial(above_sdk, workload), duration),
        )
    yield (
        "SQLite: 1,000 agents in one launch",
        partial(race, Case("quoral", "agents", "sqlite", 1000), ("langgraph",), 2, wall, duration),
    )
    widest, peak = Case("quoral", "fanout", "none", 10_000), lambda report: report["first_run_peak_mib"]
    yield "Peak memory, fan-out of 10,000", partial(race, widest, IN_MEMORY, 1, peak, partial(figure, unit="MiB"))
    yield "`import quoral`", partial(importing, "import quoral", 1.5)
    yield "Import `App`, `Workflow` and `Agent`, and define one model", partial(importing, FIRST_USE, 1.5)


def chart(done: list[Row]) -> str:
    """A bar for each speed ratio on a log scale, with a tick at its target."""
    charted = [row for row in done if row.ratio is not None]
    left, span, step = 390, 330, 24
    top = log10(max(100, *(row.ratio for row in charted)))
    height = 56 + step * len(charted)

    def x(ratio: float) -> float:
        return left + span * max(log10(ratio), 0) / top

    parts = [f'<rect width="780" height="{height}" fill="#fff"/>']
    parts.append(
        '<text x="12" y="24" font-weight="600">Times less overhead than the best peer (log; ticks are targets)</text>'
    )
    for number, row in enumerate(charted):
        y, tick, colour = 42 + step * number, x(float(row.target[:-1])), "#2f7d5b" if row.is_met else "#c2571a"
        parts += [
            f'<text x="{left - 10}" y="{y + 13}" text-anchor="end">{escape(row.title)}</text>',
            f'<rect x="{left}" y="{y}" width="{x(row.ratio) - left:.0f}" height="17" rx="2" fill="{colour}"/>',
            f'<path d="M{tick:.0f} {y - 2}v21" stroke="#111" stroke-width="2"/>',
            f'<text x="{max(x(row.ratio), tick) + 6:.0f}" y="{y + 13}">{row.outcome}</text>',
        ]
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 780 {height}" font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, *parts, "</svg>\n"])


def main() -> None:
    words, done = " ".join(sys.argv[1:]), []
    for title, measure in rows():
        if words in title:
            done.append(measure(title))
            print(" | ".join(done[-1].cells()), flush=True)
    if not words:
        versions = ", ".join(f"{package} {version(package)}" for package in PACKAGES.split())
        server = shared(Postgres)
        postgres = server.run(server.programs / "postgres", "--version").stdout.split()[2]
        versions += f", SQLite {sqlite3.sqlite_version} and PostgreSQL {postgres}"
        figures = table(["Workload", "Quoral", "Peers", "Against the best", "Target", ""], map(Row.cells, done))
        publish("compare", f"{figures}\n\nMeasured on {machine()}, with {versions}.")
        (DOCS / "images" / "benchmarks.svg").write_text(chart(done))


if __name__ == "__main__":
    main()
