"""Each figure on the pages of an execution equals a naive count of its journal, on the simulator's random runs."""

import asyncio
import re
from collections import Counter
from decimal import Decimal
from html import unescape

import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import json

from quoral import App
from quoral.journal import events as ev
from quoral.results.render.wording import distinct_labels, format_cost, format_seconds
from quoral.stores.memory.store import MemoryStore
from quoral.studio.site import make_site
from tests.simulation.undoing import UndoWorld
from tests.simulation.world import World
from tests.studio.pages import words

BRANCH_ROW = re.compile(
    r'q-branch [^>]*><span class="q-label" style="--depth:1".*?q-state">(.*?)</span>'
    r'<span class="q-number">(.*?)</span><span class="q-number">(.*?)</span>'
)
MOST_PAGES = 4
"""Of each kind, for one run."""


def text_of(html):
    return " ".join(unescape(re.sub(r"<[^>]+>", " ", html)).split())


def facts_of(page):
    return {name: text_of(value) for name, value in re.findall(r"<dt>(.*?)</dt><dd>(.*?)</dd>", page.text, re.DOTALL)}


def rows_of(html):
    rows = re.findall(r"<tr>(.*?)</tr>", html, re.DOTALL)
    return [cells for row in rows if (cells := list(map(text_of, re.findall(r"<td.*?>(.*?)</td>", row, re.DOTALL))))]


def card_of(page, key):
    found = re.search(rf'data-key="{re.escape(key)}">(.*?)</section>', page.text, re.DOTALL)
    return found[1] if found else ""


def is_within(path, place):
    return not place or f"{path}/".startswith(f"{place}/")


class Count:
    def __init__(self, journals):
        self.journals = journals
        self.seen = Counter()

    def events(self, id, kind, path=None):
        return [event for event in self.journals.get(id, ()) if type(event) is kind and path in (None, event.path)]

    def calls(self, id, place=""):
        """The account and usage of each call below `place`, those of children too."""
        ends = {end.key: end for end in self.events(id, ev.CallEnded)}
        for start in self.events(id, ev.CallStarted):
            end = ends[start.key]
            used = end.usage.input_tokens or end.usage.output_tokens or end.usage.most or end.outcome == "answered"
            if is_within(start.path, place) and used:
                yield start.account, end.usage
        for child in {start.child_id for start in self.events(id, ev.ChildStarted) if is_within(start.path, place)}:
            yield from self.calls(child)

    def check_spend(self, page, id, place=""):
        usages, facts = [usage for _, usage in self.calls(id, place)], facts_of(page)
        tokens = f"{sum(u.input_tokens for u in usages):,} in {sum(u.output_tokens for u in usages):,} out"
        expected = [cost_of(usages), tokens, f"{len(usages):,}"] if usages else [None] * 3
        assert [facts.get(name) for name in ("Cost", "Tokens", "Model calls")] == expected
        self.seen["spend"] += bool(usages)

    def check_execution(self, page, id):
        self.check_spend(page, id)
        first, stop = self.journals[id][0], [e for e in self.journals[id] if type(e) is ev.ExecutionStopped][-1]
        assert facts_of(page)["Time"] == format_seconds(round(stop.at - first.at, 6))
        accounts = {}
        for account, usage in self.calls(id):
            accounts.setdefault(account, []).append(usage)
        assert sorted(row for row in rows_of(card_of(page, "spend")) if row[1] != "0") == sorted(
            [name, f"{len(used):,}", f"{sum(u.input_tokens + u.output_tokens for u in used):,}", cost_of(used)]
            for name, used in accounts.items()
        )
        undone = sum(len(self.events(member, ev.UndoFinished)) for member in self.tree(id))
        assert undone > 15 or card_of(page, "undos").count("is-undone") == undone
        self.seen["undone"] += undone

    def tree(self, id):
        children = {start.child_id for start in self.events(id, ev.ChildStarted)}
        return [id, *(member for child in children for member in self.tree(child))]

    def check_launch(self, page, id, launch, decided):
        self.check_spend(page, id, launch.path)
        assert facts_of(page)["Time"] == format_seconds(round(decided.at - launch.at, 6))
        ends = {end.index: end for end in self.events(id, ev.BranchEnded, launch.path)}
        begun = {start.index for start in self.events(id, ev.BranchStarted, launch.path)}
        size = sum(count for _, count in launch.branches)
        expected = Counter(outcome_of(launch, decided, ends.get(index), index in begun) for index in range(size))
        tabs = {name: int(count) for name, count in re.findall(r">([A-Za-z ]+) <b>(\d+)</b></a>", page.text)}
        assert tabs == {"All branches": size, **expected}
        self.seen.update(expected)
        drawn = BRANCH_ROW.findall(page.text)
        starts = {start.index: start.at for start in reversed(self.events(id, ev.BranchStarted, launch.path))}
        for index, (state, time, cost) in zip(sorted(starts), (row for row in drawn if row[1]), strict=True):
            usages, end = [usage for _, usage in self.calls(id, f"{launch.path}/{index}")], ends.get(index, decided)
            assert state == outcome_of(launch, decided, ends.get(index), has_begun=True)
            # A loser that was left to finish, and had not, ran on after the decision until its execution stopped.
            stops = [event for event in self.journals[id] if type(event) is ev.ExecutionStopped]
            last = [end] if index in ends else [end, *stops[-1:]]
            assert time in [format_seconds(event.at - starts[index]) for event in last]
            assert cost == (cost_of(usages) if usages else "")
        weights = re.findall(r"<b>(.*?)</b>", card_of(page, f"tally:{launch.path}"))
        assert weights == [f"{weight:g}" for _, weight in decided.tally]
        if abstained := expected["abstained"]:
            assert f"{abstained} abstained" in card_of(page, f"tally:{launch.path}")
        scores = sorted((float(end.score) for end in ends.values() if end.score is not None), reverse=True)
        assert re.findall(r"<b>(.*?)</b>", card_of(page, f"scores:{launch.path}")) == [f"{n:g}" for n in scores[:10]]

    def check_steps(self, page, id):
        """The rows of the steps that ran once, to their end."""
        for path, kind, outcome, start, time, cost, _ in rows_of(page.text):
            starts, ends = self.events(id, ev.StepStarted, path), self.events(id, ev.StepFinished, path)
            if kind != "undo" and len(starts) == len(ends) == 1:
                usages = [usage for _, usage in self.calls(id, path)]
                assert start == format_seconds(starts[0].at - self.journals[id][0].at)
                assert time == format_seconds(round(ends[0].at - starts[0].at, 6))
                assert cost == (cost_of(usages) if usages else "–")  # noqa: RUF001
                agent, _, revision = path.partition("#revision-")
                if self.events(id, ev.StepStarted, f"{agent}#revision-{int(revision or 0) + 1}"):
                    assert outcome == "rejected"
                    self.seen["revised"] += 1
                yield path


def cost_of(usages):
    return format_cost(
        sum((usage.usd or 0 for usage in usages), Decimal(0)),
        is_estimated=any(usage.is_estimated for usage in usages),
        has_unpriced=any(usage.usd is None for usage in usages),
    )


def outcome_of(launch, decided, end, has_begun):
    if end is None or end.status == "cancelled":
        return "cancelled" if has_begun else "never started"
    if end.verdict != "counted":
        return str(end.verdict or end.status)
    if launch.join == "vote":
        if (key := json.decode(end.key)) is None:
            return "abstained"
        return "voted" if not decided.is_reached else "won" if key == json.decode(decided.tally[0][0]) else "dissented"
    if launch.join == "best" and decided.is_reached:
        return "won" if end.index == decided.answers[0] else "outscored"
    return "unused" if decided.group is not None and end.index not in decided.answers else "counted"


async def check_pages(world):
    async with App(store=MemoryStore(database=world.database)) as app:
        ids = dict.fromkeys(write.execution_id for _, write in world.history)
        count = Count(await app.store.read_many(ids))
        transport = httpx2.ASGITransport(make_site(app, "token"))
        async with httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1/token/") as client:

            async def get(page, **query):
                return (await client.get(page, params=query)).raise_for_status()

            for id, journal in sorted(count.journals.items())[:MOST_PAGES]:
                count.check_execution(page := await get("execution", id=id), id)
                for ancestor in (*journal[0].ancestors[:1], *journal[0].ancestors[-1:]):
                    assert re.search(rf"(Root|Parent|root) {re.escape(ancestor.execution_id)} ", words(page))
                for path in list(count.check_steps(await get("steps", id=id), id))[:MOST_PAGES]:
                    count.check_spend(await get("step", id=id, path=path), id, path)
                if not any(type(event) is ev.ExecutionContinued and event.is_retry for event in journal):
                    for decided in count.events(id, ev.JoinDecided)[:MOST_PAGES]:
                        launch = count.events(id, ev.LaunchStarted, decided.path)[0]
                        count.check_launch(await get("launch", id=id, path=launch.path), id, launch, decided)
    return count.seen


@pytest.mark.parametrize(
    ("kind", "seeds", "traits"),
    [
        (World, range(0, 600, 11), {"spend", "won", "dissented", "abstained", "never started", "rejected", "revised"}),
        (UndoWorld, range(0, 110, 11), {"undone"}),
    ],
)
def test_every_figure_equals_a_count_of_the_journal(kind, seeds, traits):
    seen = Counter()
    for seed in seeds:
        (world := kind(seed)).run()
        try:
            seen += asyncio.run(check_pages(world))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert traits <= set(seen)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.lists(st.sampled_from(["a", "b", " ", "\n", "x" * 50]), max_size=6).map("".join), unique=True))
def test_different_keys_never_get_the_same_label(keys):
    labels = distinct_labels(keys, 40)
    assert len(set(labels)) == len(keys)
    assert all(len(label) <= 50 and "\n" not in label for label in labels)
