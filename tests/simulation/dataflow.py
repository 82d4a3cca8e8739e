"""A second, naive interpreter, which knows only what is stored.

It walks a flow up to one place, and gives the value and the state that must arrive there. Each run of a step
gives a value of its own, so work that starts on a result that is not stored, or on the wrong one, is caught.
"""

from msgspec import json

from quoral.analysis.plan import LaunchNode, LoopNode, RouteNode, StepNode, SwitchNode
from quoral.core.joins import JoinBest, JoinVote
from tests.simulation.loop import require


class _Arrived(Exception):
    pass


class _Failed(Exception):
    """Carries what a side path would receive."""


def arriving_at(ledger, target):
    """`(value, state)` at the step or arbiter whose path is `target`, or with `None` at the finish."""
    target = target and target.partition("/tool.")[0]  # An agent hands its own input to its tools.
    try:
        end = _Walk(ledger, target).nodes(ledger.plan.starts[0].nodes[:-1], "", json.decode(ledger.started.input), [])
    except _Arrived as arrival:
        return arrival.args
    except _Failed:
        end = None
    require(target is None, f"{target} is not on the path that the stored events take")
    return end


class _Walk:
    def __init__(self, ledger, target):
        self.ledger = ledger
        self.target = target

    def nodes(self, nodes, prefix, value, state):
        for node in nodes:
            path = prefix + node.key
            try:
                value, state = self.node(node, path, value, state)
            except _Failed as failure:
                if not node.handlers:
                    raise
                self.require_stored(path in self.ledger.handled, f"the handling of {path}")
                given = failure.args[0] if type(node) is LaunchNode else value
                value, state = self.nodes(node.handlers[0].nodes, f"{path}#{node.handlers[0].key}/", given, state)
                continue
            if type(node) is LaunchNode and node.groups:
                won = node.groups[self.ledger.launches[path].decided.group]
                value, state = self.nodes(won.nodes, f"{path}#{won.key}/", value, state)
        return value, state

    def node(self, node, path, value, state):
        if type(node) is StepNode:
            output = self.step(path, value, state)
            return output, [*state, str(output)] if node.kind == "action" else state
        if type(node) is SwitchNode:
            case = node.cases[isinstance(value, str)]
            return self.nodes(case.nodes, f"{path}/{case.key}/", value, state)
        if type(node) is RouteNode:
            (name,) = self.step(path, value, state)
            return self.nodes(node.routes[name == "right"].nodes, f"{path}/{name}/", value, state)
        if type(node) is LoopNode:
            for number in range(1, node.max_iterations + 1):
                value, state = self.nodes(node.body, f"{path}/{number}/", value, state)
                if node.until and self.step(f"{path}/{number}/{node.until.key}", value, state):
                    break
            return value, state
        return self.launch(node, path, value, state)

    def step(self, path, value, state):
        if path == self.target:
            raise _Arrived(value, state)
        if path not in self.ledger.outputs:
            self.require_stored(path in self.ledger.failures, path)
            raise _Failed(value)
        return self.ledger.outputs[path]

    def launch(self, node, path, value, state):
        def branch(index):
            if node.items:
                return self.branch(node.branches[0], f"{path}/{index}/", value[index], state)
            listed = [each for each in node.branches for _ in range(each.count)]
            return self.branch(listed[index], f"{path}/{index}/", value, state)

        if self.target is not None and self.target.startswith(f"{path}/"):
            index, _, rest = self.target.removeprefix(f"{path}/").partition("/")
            answer = branch(int(index))
            require(
                rest.startswith("#") or rest.endswith("#score"),
                f"{self.target} is not on the path that its branch takes",
            )
            raise _Arrived(*answer)
        launch = self.ledger.launches.get(path)
        self.require_stored(launch is not None and launch.decided is not None, f"the decision of {path}")
        answers = {index: branch(index) for index in launch.answers}
        values = [answer for answer, _ in answers.values()]
        if not launch.decided.is_reached:
            raise _Failed(values)
        merged = state + [entry for index in sorted(answers) for entry in answers[index][1][len(state) :]]
        return values[0] if isinstance(node.join, JoinVote | JoinBest) else values, merged

    def branch(self, branch, prefix, value, state):
        """Only the first arbiter of a random flow has revisions. Each gets the input of the agent's first run."""
        if not branch.revisions:
            return self.nodes(branch.nodes, prefix, value, state)
        value, state = self.nodes(branch.nodes[:-1], prefix, value, state)
        checks = sum(map(len, branch.checks))
        for revision in range(branch.revisions[0] + 1):
            answer = self.step(prefix + branch.nodes[-1].key + f"#revision-{revision}" * (revision > 0), value, state)
            critic = f"{prefix}#{revision * checks}"
            if critic == self.target:
                break
            self.require_stored(critic in self.ledger.verdicts, f"the verdict at {critic}")
            if self.ledger.verdicts[critic]:
                break
        return answer, state

    def require_stored(self, is_stored, what):
        require(is_stored, f"{self.target or 'the end'} came before {what} was stored")
