from decimal import Decimal
from html.parser import HTMLParser

import pytest

from quoral import Workflow, action, seconds, start
from quoral.results.render.html import page_html, timeline_html
from quoral.results.render.timeline import Mark, lay_out, lay_out_branches
from quoral.results.render.wording import format_cost, format_seconds
from tests.journal.viewed import MARKUP, SCRIPT, Score, agent, app_with, family, good, panel, reply, slow


async def run(workflow, value="x", script=SCRIPT, **options):
    async with app_with(script) as app:
        return await app.execute(workflow, value, **options)


async def test_a_result_prints_its_decision_and_output():
    result = await run(panel, id="p")
    lines = str(result).splitlines()

    assert lines[0].startswith("panel p: finished in 3 s; ~$0.000") and lines[0].endswith("4 calls")
    assert lines[1:4] == [
        "parallel: reached; 2 counted, 1 rejected, 1 cancelled; deadline 30 s",
        f"  wild: rejected, 1 s, $0.00011, by in_range: too high {MARKUP}",
        "  good: counted, 2 s, $0.00011",
    ]
    assert lines[-1] == 'output: [{"score":7},{"score":8}]'


async def test_each_branch_has_a_bar_with_the_decision_the_deadline_and_hedges_marked():
    flow = start(str).parallel(slow, good).join_quorum(min=1, max=2, deadline=seconds(8), launch="as_needed")
    timeline = lay_out(await run(Workflow("w", flow.finish(list[Score]))))
    (launch,) = timeline.rows

    assert [(row.label, row.state, row.start, row.end) for row in launch.rows] == [
        ("slow", "cancelled", 0, 8),
        ("good", "counted", 0, 2),
    ]
    assert launch.rows[0].marks == [Mark("decision", 8), Mark("deadline", 8), Mark("hedge", 4)]


@pytest.mark.parametrize(("deadline", "axis", "is_beyond"), [(3, 3, False), (30, 2, True)])
async def test_the_axis_reaches_a_near_deadline_and_points_to_a_far_one(deadline, axis, is_beyond):
    flow = start(str).parallel(slow, good).join_quorum(min=1, deadline=seconds(deadline))
    timeline = lay_out(await run(Workflow("w", flow.finish(list[Score]))))

    assert (timeline.seconds, timeline.rows[0].marks[1]) == (axis, Mark("deadline", deadline, is_beyond))
    assert ("q-deadline q-beyond" in timeline_html(timeline)) == is_beyond
    assert ("deadline, beyond the right edge" in timeline_html(timeline)) == is_beyond


async def test_children_unfold_under_their_branch():
    result = await run(family)
    branch = lay_out(result).rows[0].rows[1]

    assert [(row.kind, row.execution_id) for row in branch.rows] == [("child", result.children[1].id)]
    assert [(row.label, row.end, row.cost) for row in branch.rows[0].rows] == [("good", 2, "$0.00011")]


async def test_a_huge_launch_gets_few_rows_and_keeps_the_ones_that_matter():
    @action
    async def check(item: int) -> int:
        return 1 // (item - 1500)

    flow = start(list[int]).for_each(check).join(failures="skip").finish(list[int])
    result = await run(Workflow("w", flow), list(range(2000)))
    rows = lay_out(result, max_branches=10).rows[0].rows

    assert [row.label for row in rows[-2:]] == ["check[1500]", "1,990 more branches"] and len(rows) == 11
    page = lay_out_branches(result, result.launches[0], result.launches[0].branches[100:102])
    assert ([row.label for row in page.rows[0].rows], rows[-1].path) == (["check[100]", "check[101]"], "for_each")
    assert len(result._repr_html_()) < 40_000 and len(str(result)) < 1000


async def test_stored_text_stays_text_in_html():
    named = agent("<b onclick='x'>")
    workflow = Workflow(MARKUP, start(str).parallel(named).join().finish(list[Score], name=MARKUP))
    results = await run(workflow, script={named: reply(1, 1)}, id=MARKUP), await run(panel)
    tags, attributes, text = set(), set(), []

    class Reader(HTMLParser):
        handle_data = text.append

        def handle_starttag(self, tag, pairs):
            tags.add(tag)
            attributes.update(name for name, _ in pairs)

    for result in results:
        Reader().feed(page_html(result) + timeline_html(lay_out(result), link=lambda row: f"?path={row.path}"))

    assert not tags & {"img", "b", "script", "link"} and not attributes & {"onerror", "onclick", "src"}
    assert "<b onclick='x'>" in text and f"by in_range: too high {MARKUP}" in text


@pytest.mark.parametrize(
    ("usd", "text"), [("0", "$0.00"), ("0.000004", "$0.0000040"), ("0.25", "$0.2500"), ("1234.567", "$1,234.57")]
)
def test_a_small_cost_never_prints_as_zero(usd, text):
    assert format_cost(Decimal(usd)) == text


def test_durations_print_in_a_fitting_unit():
    spans = (0.0004, 0.25, 0.9999, 12.34, 119.9, 3700, 200_000)

    assert list(map(format_seconds, spans)) == [
        "0.4 ms",
        "250 ms",
        "1 s",
        "12.3 s",
        "2 min 0 s",
        "1 h 1 min",
        "2 d 7 h",
    ]
