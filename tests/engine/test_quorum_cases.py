import json
from pathlib import Path

import pytest

from quoral import Workflow, group, seconds
from tests.support.race import Race, position, positions, records, runner

CASES = [json.loads(line) for line in (Path(__file__).parents[1] / "data/quorum-cases.jsonl").read_text().splitlines()]


def then_list(path, branches, name):
    return path.to(position if len(branches) == 1 else positions).finish(list[int], name=name)


def workflow_of(case, race):
    launch = race.launch(max_concurrency=case["max_concurrency"])
    deadline = case["deadline_ms"] and seconds(case["deadline_ms"] / 1000)
    if "groups" not in case:
        joined = launch.join_quorum(min=case["min"], max=case["max"], deadline=deadline)
        return Workflow("case", then_list(joined, race.names, "null"))
    paths = []
    for number, given in enumerate(case["groups"]):
        members = group(*map(runner, given["steps"]))
        members = members.priority(given["priority"]) if given["priority"] else members
        paths.append(then_list(members, race.names, str(number)))
    return Workflow("case", launch.join_quorum_groups(*paths, deadline=deadline))


@pytest.mark.parametrize("case", CASES, ids=range(1, len(CASES) + 1))
async def test_a_worked_case_has_its_expected_outcome(case):
    race = Race([(branch["step"], branch["ms"] / 1000, branch["outcome"]) for branch in case["branches"]])
    result = await race.run(workflow_of(case, race))
    launch = result.launches[0]
    sequences = {branch.accepted_sequence: at for at, branch in enumerate(launch.branches) if branch.accepted_sequence}
    assert {
        "decided_ms": round(race.elapsed * 1000),
        "error": result.error and type(result.error).__name__,
        "group": result.finish and json.loads(result.finish),
        "counted": [sequences[number] for number in range(1, len(sequences) + 1)],
        "answers": None if result.error else result.output,
        "records": [list(record) for record in records(result)],
    } == case["expected"]
    assert launch.is_quorum_reached == (result.error is None)
