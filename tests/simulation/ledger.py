"""Reads one execution's events as they are stored, and checks each against those before it."""

from collections import Counter
from functools import lru_cache
from math import inf

from msgspec import Raw, json

from quoral import ProviderAccessError
from quoral.analysis.plan import LaunchNode, LoopNode
from quoral.journal import events as ev
from tests.simulation.joins import decide
from tests.simulation.loop import require


@lru_cache(maxsize=1024)
def _node_at(plan, path):
    return next(node for at, node in _places(plan.starts[0].nodes, "") if at == path)


def _places(nodes, prefix):
    for node in nodes:
        path = prefix + node.key
        yield path, node
        inside = [(f"#{side.key}", side.nodes) for side in (*node.handlers, *getattr(node, "groups", ()))]
        inside += [(f"/{case.key}", case.nodes) for case in getattr(node, "cases", ())]
        inside += [(f"/{route.name}", route.nodes) for route in getattr(node, "routes", ())]
        if type(node) is LoopNode:
            inside += [(f"/{number + 1}", node.body) for number in range(node.max_iterations)]
        if type(node) is LaunchNode:
            listed = [each for each in node.branches for _ in range(node.items.max_items if node.items else each.count)]
            inside += [(f"/{index}", branch.nodes) for index, branch in enumerate(listed)]
        for suffix, inner in inside:
            yield from _places(inner, f"{path}{suffix}/")


class LaunchLedger:
    def __init__(self, started, node, earlier, retries):
        self.started = started
        self.node = node
        self.retries = retries
        self.names = [name for name, copies in started.branches for _ in range(copies)]
        self.ended = [event for event in earlier.ended if event.status == "finished"] if earlier else []
        """Before the decision. A retry keeps the answers."""
        self.gone = {event.index for event in self.ended}
        self.running = set()
        self.starts = {}
        self.hedged = set()
        self.decided = None
        self.surplus = []
        self.paused = set()
        self.moved = Counter()
        """The seconds that each branch has been given back for the queue."""
        self.had_time_until = -inf
        """A branch that pauses again loses its extra time, but may have used it until then."""
        self.unattended = Counter()
        """The seconds from its latest answer until an owner came."""
        self.stopped = {}
        self.answered = (earlier.answered | earlier.answered_late) - self.gone if earlier else set()
        """The branches whose own answer a person or a child gave in time, or at any time before a retry."""
        self.answered_late = set()

    def deadline_of(self, index):
        return (
            inf
            if self.started.deadline is None or index in self.stopped
            else self.started.deadline + self.moved[index] + self.unattended[index]
        )

    @property
    def latest_deadline(self):
        latest = max(self.had_time_until, *map(self.deadline_of, (None, *self.starts)))
        return latest + self.node.join.grace if self.answered and latest < inf else latest

    def stop_clock(self, index, at):
        if at < self.deadline_of(index):
            self.stopped.setdefault(index, at)

    def start_clock(self, index, at):
        self.moved[index] += max(at - self.stopped.pop(index, at), 0)

    def take_answer(self, event):
        index, _, rest = event.path.removeprefix(f"{self.started.path}/").partition("/")
        listed = [each for each in self.node.branches for _ in range(99 if self.node.items else each.count)]
        branch = listed[int(index)]
        if type(event) is not ev.ChildReported and int(index) in self.paused:
            self.stop_clock(int(index), event.at)
        is_own = type(event) is ev.PauseAnswered or (type(event) is ev.ChildReported and not branch.is_judged)
        if is_own and rest == branch.nodes[-1].key:
            (self.answered if event.at < self.deadline_of(int(index)) else self.answered_late).add(int(index))

    def add(self, event):
        require(event.index not in self.gone, f"{event} follows the end of its branch")
        if type(event) is ev.BranchStarted:
            require(self.decided is None and self.outcome() is None, f"{event} follows the decision")
            if event.index not in self.starts:
                self._check_needed(event)
                require(event.at < self.deadline_of(None), f"{event} comes after the deadline")
                self.starts[event.index] = event.at
                self.moved[event.index] = self.moved[None] + event.at - self.stopped.get(None, event.at)
            elif event.index in self.paused:
                self.paused.remove(event.index)
                self.unattended[event.index] = max(event.at - self.stopped.pop(event.index, event.at), 0)
            self.running.add(event.index)
            require(len(self.running) <= (self.node.max_concurrency or 99), f"{event} passes max_concurrency")
        elif type(event) is ev.BranchHedged:
            require(event.index not in self.hedged, f"{event} is the branch's second hedge")
            require(event.at >= self.starts[event.index] + self.node.join.hedge_after, f"{event} comes early")
            self.hedged.add(event.index)
        else:
            self.running.discard(event.index)
            self.paused.add(event.index)
            if type(event) is ev.BranchPaused:
                self.had_time_until = max(self.had_time_until, min(event.at, self.deadline_of(event.index)))
                self.unattended[event.index] = 0
        if type(event) is ev.BranchEnded:
            self.gone.add(event.index)
            self._check_end(event)

    def _check_needed(self, event):
        """As needed, a branch starts only if those in flight could not settle the launch, or for a hedge."""
        join, in_flight = self.node.join, [index for index in self.starts if index not in self.gone]
        if event.is_hedge:
            require(self.hedged, f"{event} is a hedge for nothing")
        elif self.started.join == "best" and join.launch == "as_needed" and join.enough is not None:
            require(not in_flight, f"{event} was not needed")
        elif self.started.join in ("quorum", "vote") and join.launch == "as_needed":
            keys = Counter(bytes(each.key) for each in self.ended if each.verdict == "counted")
            best = next((key for key, _ in keys.most_common() if key != b"null"), b"0")
            hopes = [ev.BranchEnded(0, "", index, status="finished", key=Raw(best)) for index in in_flight]
            settled = decide(join, self.names, self.ended + hopes)
            require(settled is None, f"{event} was not needed")

    def _check_end(self, event):
        self.surplus += [event.index] * (event.verdict == "surplus")
        if self.decided is not None:
            require(event.sequence is None, f"{event} counts after the decision")
            return
        require(self.outcome() is None, f"{event} was taken, although the launch was already settled")
        is_late = event.at >= self.deadline_of(event.index)
        if event.status == "cancelled" or event.verdict == "surplus":
            require(is_late, f"{event} had time left")
            self._check_not_lost(event.index, event)
            return
        if event.verdict == "counted":
            sequence = sum(each.verdict == "counted" for each in self.ended) + 1
            require(event.sequence == sequence, f"{event} should have the sequence number {sequence}")
            require(not is_late or event.index in self.answered, f"{event} counts too late")
        self.ended.append(event)

    def _check_not_lost(self, index, event):
        """Only an arbiter that outlasts the grace can keep an answer that was given in time from counting."""
        is_judged = any(branch.is_judged for branch in self.node.branches)
        has_waited = is_judged and event.at >= self.starts[index] + self.node.join.grace
        require(index not in self.answered or has_waited, f"{event} loses the answer of branch {index}")

    def outcome(self, is_expired=False):
        return decide(self.node.join, self.names, self.ended, is_expired=is_expired)

    def decide(self, event):
        require(self.decided is None, f"{event} is a second decision")
        is_expired = event.reason == "deadline"
        require(not is_expired or event.at >= self.started.deadline, f"{event} comes before the deadline")
        for index in self.starts.keys() - self.gone if is_expired else ():
            require(event.at >= self.deadline_of(index), f"{event} comes before the deadline of branch {index}")
            self._check_not_lost(index, event)
        require(not is_expired or self.outcome() is None, f"{event} waited for the deadline needlessly")
        answers = self.answers if self.started.join == "all" else list(event.answers)
        expected = self.outcome(is_expired)
        if event.reason == "fault" and any(each.error and each.error.find(ProviderAccessError) for each in self.ended):
            expected = (
                False,
                [each.index for each in self.ended if each.status == "finished" and not each.rejected_by],
                None,
            )
        elif event.is_plurality or (event.is_reached and self.started.join == "all"):
            refused = [each for each in self.ended if each.error and each.error.find(ProviderAccessError)]
            require(not refused, f"{event} hides {refused}")
        if expected and self.started.join == "all":
            expected = expected[0], sorted(expected[1]), None
        require((event.is_reached, answers, event.group) == expected, f"{event} should be {expected}")
        self.decided = event

    @property
    def answers(self):
        if self.started.join == "all":
            return sorted(event.index for event in self.ended if event.status == "finished" and not event.is_veto)
        is_handed_over = self.started.join == "vote" and not self.decided.is_reached and self.decided.reason != "fault"
        return [*self.decided.answers, *self.surplus * (is_handed_over and self.node.partial is not None)]


class Ledger:
    def __init__(self, started, plan):
        self.started = started
        self.plan = plan
        self.outputs = {}
        self.failures = set()
        self.turns = Counter()
        self.verdicts = {}
        """Whether each arbiter accepted."""
        self.handled = set()
        self.launches = {}
        self.given = {}
        """What a person or a child gave for each step."""
        self.retries = 0
        self.stop = None
        self.working = set()
        """The children that are neither queued, paused nor over, as far as this execution has heard."""
        self._queued = set()
        self._paused = set()

    def add(self, event):
        has_ended = self.stop is not None and self.stop.status.has_ended
        is_retry = type(event) is ev.ExecutionContinued and event.is_retry
        if has_ended and type(event) is ev.UndoAllRequested:
            require(event.stop.status == self.stop.status, f"{event} changes how the execution ended")
            self.stop, has_ended = None, False
        require(not has_ended or (is_retry and self.stop.status != "finished"), f"{event} follows {self.stop}")
        self._follow_children(event)
        match event:
            case ev.BranchEnded(verdict="counted"):
                self._check_counted(event)
                self.launches[event.path].add(event)
            case ev.BranchEvent():
                self.launches[event.path].add(event)
            case ev.StepFinished() | ev.StepFailed():
                self._end_step(event)
            case ev.PartRecorded(kind="turn"):
                self.turns[event.path.rpartition("/")[0]] += 1
            case ev.PartRecorded(kind="tool"):
                self.outputs[event.path.removesuffix("/result")] = None
            case ev.ArbiterChecked():
                require(event.path not in self.verdicts, f"{event} is a second verdict")
                self.verdicts[event.path] = event.is_accepted
            case ev.LaunchStarted():
                self._start_launch(event)
            case ev.JoinDecided():
                self.launches[event.path].decide(event)
            case ev.DeadlineStopped():
                below = event.path if event.index is None else f"{event.path}/{event.index}"
                busy = [path for path in self.working - self._queued if path.startswith(f"{below}/")]
                require(not busy, f"{event} comes while {busy} work")
                self.launches[event.path].stop_clock(event.index, event.at)
            case ev.DeadlineResumed():
                self.launches[event.path].start_clock(event.index, event.at)
            case ev.ErrorHandled():
                self.handled.add(event.path)
            case ev.PauseAnswered():
                require(event.path not in self.given, f"{event} is a second answer")
                self.given[event.path] = json.decode(event.answer)
            case ev.ChildReported(stop=ev.ExecutionStopped(status="finished")):
                self.given[event.path] = json.decode(event.stop.output)
            case ev.ExecutionContinued():
                self.stop = None
                self.retries += is_retry
                self.failures = {path for path in self.failures if not is_retry or self._is_built_on(path)}
            case ev.ExecutionStopped():
                self.stop = event

    def is_settled(self, path):
        """Whether the step or arbiter at `path` must never run again."""
        return path in self.outputs or path in self.verdicts or path in self.failures

    def _check_counted(self, event):
        """Its score and its number of revisions are those of the steps that were stored."""
        prefix = f"{event.path}/{event.index}/"
        own = {path: output for path, output in self.outputs.items() if path.rpartition("/")[0] + "/" == prefix}
        scores = [output for path, output in own.items() if path.endswith("#score")]
        require(scores == [event.score] * (event.score is not None), f"{event} should have the score {scores}")
        revisions = sum("#revision-" in path.removeprefix(prefix) for path in own)
        require(event.revisions == revisions, f"{event} took {revisions} revisions")

    def _is_built_on(self, path):
        reached = (at for at, launch in self.launches.items() if launch.decided and launch.decided.is_reached)
        return path in self.handled or any(path.startswith(f"{above}/") for above in (*reached, *self.handled))

    def _follow_children(self, event):
        is_answer = type(event) is ev.PauseAnswered
        if type(event) in (ev.ChildStarted, ev.ChildCancelled, ev.ChildReported):
            is_paused = type(event) is ev.ChildReported and event.stop.status == "paused"
            (self._paused.add if is_paused else self._paused.discard)(event.path)
        match event:
            case ev.ChildStarted():
                self.working.add(event.path)
            case ev.ChildCancelled():
                self.working.discard(event.path)
            case ev.ChildReported() if event.stop.status != "waiting":
                self.working.discard(event.path)
                is_answer = event.stop.status == "finished"
            case ev.ChildWoken():
                is_answer = event.path in self._paused
            case ev.QueueEntered():
                self._queued.add(event.path)
            case ev.QueueLeft():
                self._queued.discard(event.path)
        for path, launch in self.launches.items() if is_answer else ():
            if event.path.startswith(f"{path}/") and launch.decided is None:
                launch.take_answer(event)

    def _end_step(self, event):
        require(not self.is_settled(event.path), f"{event} is a second result")
        if type(event) is ev.StepFinished:
            output = self.outputs[event.path] = json.decode(event.output)
            require(self.given.get(event.path, output) == output, f"{event} is not what the step was given")
        elif event.retry_at is None:
            self.failures.add(event.path)

    def _start_launch(self, event):
        earlier = self.launches.get(event.path)
        if earlier is not None:
            is_final = earlier.decided is not None and earlier.decided.is_reached
            is_reopened = earlier.retries < self.retries and not is_final and event.path not in self.handled
            require(is_reopened, f"{event} starts the launch again")
        self.launches[event.path] = LaunchLedger(event, _node_at(self.plan, event.path), earlier, self.retries)
