"""Checks the recorded values of an execution against a new flow's types, and collects what must be renumbered."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from msgspec import Raw, json

from quoral.analysis.plan import Plan, StepNode
from quoral.analysis.shape import Places, fingerprint, start_place
from quoral.core.encoding.codec import Codec, CodecError, codec_for
from quoral.core.error_records import describe_error, message_of
from quoral.core.joins import JoinVote
from quoral.core.paths import ROOT, StepPath
from quoral.engine.fit.answers import takes_answers_of
from quoral.engine.fit.losses import require_whole
from quoral.engine.fit.values import StoredValue, Variant, find_variant, fingerprints_in, read_strictly, variants_in
from quoral.engine.state.state import State
from quoral.engine.variants import finish_codec, finished_output, read_variant, variant_names
from quoral.journal import events as ev
from quoral.journal.replay import PauseRecord, ReplayState
from quoral.rules.keys import vote_key


class FlowMismatchError(Exception):
    """Says what the execution has recorded or begun that the flow would change."""


class Records:
    """Each method raises `FlowMismatchError`. `facts` are those of the step's place in the stored shape."""

    def __init__(self, replay: ReplayState) -> None:
        self.variants: dict[StepPath, tuple[int, str]] = {}
        self.values: dict[StepPath, Raw] = {}
        self.keys: dict[StepPath, dict[int, Raw]] = {}
        self.retyped = 0
        """How many outputs have been met whose type has changed."""
        self._replay = replay

    def find_start(self, plan: Plan, places: Places) -> int:
        """The path that the input now picks."""
        replay, before = self._replay, list[list[str]]()
        while (place := start_place(len(before))) in places:
            before.append(fingerprints_in(places[place]["input"]))
        position = sum(map(len, before[: replay.start])) + replay.variant
        value = StoredValue(
            bytes(replay.input), position, replay.variant_name, [each for start in before for each in start]
        )
        codecs = [start.output.codec for start in plan.starts]
        with _reading("the input"):
            found = find_variant(value, variants_in(*codecs))
            self._keep_generated(ROOT, found, value)
        self._renumber(ROOT, found, replay.variant, replay.variant_name)
        return codecs.index(found.codec)

    def check_step(self, node: StepNode, path: StepPath, facts: dict[str, Any], cases: Sequence[str]) -> None:
        """`cases` are those of the switch that followed the step, which can name a variant of format 1."""
        replay, codec, before = self._replay, node.output.codec, fingerprints_in(facts["output"])
        step, pause = replay.steps.get(path), replay.pauses.get(path)
        is_retyped = facts["output"] != fingerprint(codec)
        if pause is not None and node.shown is not None and facts.get("inputs", []) != _input_fingerprints(node):
            with _reading(f"what {path} showed"):
                node.shown.recall(bytes(pause.opened.input))
        if type(step) is ev.StepFinished:
            self.retyped += is_retyped
            if is_retyped or len(before) > 1:
                name = step.variant_name or _name_from(cases, step.variant, len(before))
                value = StoredValue(bytes(step.output), step.variant, name, before)
                with _reading(f"the output of {path}"):
                    found = find_variant(value, variants_in(codec))
                    self._keep_generated(path, found, value)
                self._renumber(path, found, step.variant, step.variant_name)
        elif pause is not None and is_retyped:
            self._check_pause(pause, codec, path, before, cases)

    def check_report(self, plan: Plan, path: StepPath, stop: ev.ExecutionStopped, before: str | None) -> None:
        """`before` is the fingerprint of the finish, which format 1 needs since it names no variant."""
        with _reading(f"the output of {path}"):
            require_whole(bytes(stop.output), finished_output(plan, stop).value)
            if not stop.variant_name and before is not None:
                value = StoredValue(bytes(stop.output), stop.variant, "", fingerprints_in(before))
                if find_variant(value, variants_in(finish_codec(plan, stop))).index != stop.variant:
                    raise CodecError("the members of its union have moved")

    def recount(self, join: JoinVote, launch: StepPath, index: int, node: StepNode, path: StepPath) -> None:
        """Find what the answer at `path` votes for now, so that it still agrees with answers that are to come."""
        if type(step := self._replay.steps.get(path)) is ev.StepFinished:
            variant = self.variants[path][0] if path in self.variants else step.variant
            try:
                key = vote_key(join, read_strictly(node.output.codec, bytes(step.output), variant))[1]
            except Exception as error:
                raise FlowMismatchError(
                    f"the vote's key fails on the output of {path}: {describe_error(error)}"
                ) from None
            if key is not None:
                self.keys.setdefault(launch, {})[index] = Raw(key.encode())

    def check_state(self, state_type: type | None, before: str | None) -> None:
        replay = self._replay
        if before is None or (state_type is not None and before == fingerprint(codec_for(state_type))):
            return
        finished = [step for step in replay.steps.values() if type(step) is ev.StepFinished]
        saved = [each for path, each in replay.states.items() if type(replay.steps.get(path)) is not ev.StepFinished]
        changes: list[ev.StepFinished | ev.StateSaved] = [*saved, *finished]
        patches = [bytes(each.state) for each in sorted(changes, key=lambda each: each.at) if each.state != ev.NOTHING]
        if state_type is None:
            if patches:
                raise FlowMismatchError("the state was removed")
            return
        state = State.initial(state_type)
        with _reading("the state"):
            for patch in patches:
                # Each branch patched its own copy of the state, so a patch may name a key that this one lacks.
                with suppress(LookupError):
                    state = state.apply(patch)
            read_strictly(state.codec, state.stored(), 0)

    def _check_pause(
        self, pause: PauseRecord, codec: Codec, path: StepPath, before: list[str], cases: Sequence[str]
    ) -> None:
        answered = pause.answered
        if answered is None or answered.variant is None:
            # An answer has no variant if a process without the workflow took it, so only the schema has checked it.
            is_pending = pause.takes_answer or answered is not None
            if is_pending and not takes_answers_of(json.decode(pause.opened.schema), codec.schema):
                raise FlowMismatchError(f"{path} has asked for an answer that {codec.name} would not take")
            return
        with _reading(f"the answer to {path}"):
            if answered.variant_name and (len(before) == 1 or answered.variant_name in variant_names(codec)):
                data = bytes(answered.answer)
                require_whole(data, read_variant(codec, data, answered.variant, answered.variant_name))
            else:
                name = answered.variant_name or _name_from(cases, answered.variant, len(before))
                value = StoredValue(bytes(answered.answer), min(answered.variant, len(before) - 1), name, before)
                self._renumber(path, find_variant(value, variants_in(codec)), answered.variant, "")

    def _keep_generated(self, path: StepPath, found: Variant, value: StoredValue) -> None:
        """A new field whose default is generated, such as an id, would otherwise differ for each reader."""
        codec = found.codec
        if codec.traits.may_vary and found.fingerprint != value.fingerprints[value.variant]:
            self.values[path] = Raw(codec.encode(codec.validated(codec.decode(value.data, found.index)))[1])

    def _renumber(self, path: StepPath, found: Variant, variant: int, name: str) -> None:
        if found.index != variant or (found.name != name and (name or len(found.codec.variants) > 1)):
            self.variants[path] = found.index, found.name


def _input_fingerprints(node: StepNode) -> list[str]:
    return [fingerprint(param.codec) for param in node.params if param.codec]


def _name_from(cases: Sequence[str], variant: int, count: int) -> str:
    """A switch with one case for each variant has their names."""
    is_telling = len(cases) == count and all(map(str.isidentifier, cases))
    return sorted(cases, key=lambda name: (name == "None", name))[variant] if is_telling else ""


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except CodecError as error:
        raise FlowMismatchError(f"{what} no longer fits its type: {message_of(error)}") from None
