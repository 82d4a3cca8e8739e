"""The state of one pass over a flow.

A step cannot know which slots to write until every later reader is known, nor a loop its scope until its body has
been read. So passes repeat until one finds nothing new: two for a plain chain, and one more for each level of nesting.
`Findings` carries over from pass to pass. Only the last pass's nodes and diagnostics are kept.

A *site* numbers a place in the flow. Every pass visits the same places in the same order, so the numbers are stable.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import NoneType
from typing import Any

from msgspec import Struct

from quoral.analysis import plan
from quoral.analysis.annotations import Need, Signature, signature_of
from quoral.analysis.planned_undo import PlannedUndo
from quoral.analysis.scope import Fact, Origin, Place
from quoral.analysis.slots import Slot, Slots
from quoral.analysis.storable import why_unstorable
from quoral.core.encoding.codec import Codec, codec_for, type_name
from quoral.core.errors import Diagnostic
from quoral.core.paths import step_name
from quoral.core.runtime import Placement
from quoral.flow.agents import PydanticAgent
from quoral.flow.builders import Builder
from quoral.flow.functions import is_annotation
from quoral.flow.steps import Step, ThisWorkflow, is_step


class RouteOptions(Struct):
    """Collects the optional branches of the launch that begins a route."""

    choice: Any
    """Identifies the route, if a model chooses it."""
    optional: list[plan.OptionalBranch] = []


class Binding(Struct, frozen=True):
    """What a parameter was bound to, for people to read."""

    label: str
    type: str
    fact: Fact


class Findings:
    """What one pass leaves for the next."""

    def __init__(self, starts: list[Any], max_depth: int | None) -> None:
        self.starts = starts
        self.max_depth = max_depth
        self.slots = Slots()
        self.output: Any = NoneType
        self.recursing: set[Any] = set()
        """The choices by a model that lead to `ThisWorkflow`."""
        self.loops: dict[int, tuple[dict[Slot, Fact], tuple[Origin, ...]]] = {}
        """What each loop's body leaves for its next round."""
        self.signatures: dict[Callable[..., Any] | int, Signature] = {}
        self._instances: dict[int, Any] = {}

    def instance(self, given: Any, make: Callable[[Any], Any]) -> Any:
        """The one object that stands for a bare agent or an arbiter class in every pass."""
        if id(given) not in self._instances:
            self._instances[id(given)] = make(given)
        return self._instances[id(given)]

    @property
    def progress(self) -> object:
        return self.slots.changes, len(self.recursing), self.output


class AnalysisPass:
    def __init__(self, known: Findings, read_path: Callable[..., tuple[plan.Node, ...]]) -> None:
        self.known = known
        self.slots = known.slots
        self.read_path = partial(read_path, self)
        """`sequences.read_path`, passed in because it and the readers of nested paths call each other."""
        self.sites = 0
        self.has_unknown_type = False
        """Set once an output's type is unknown. What a later step seems to lack is then not reported."""
        self.diagnostics: dict[object, Diagnostic] = {}
        self.style: dict[object, Diagnostic] = {}
        self.loops: dict[int, tuple[dict[Slot, Fact], tuple[Origin, ...]]] = {}
        self.finishes: dict[str, tuple[int, Codec]] = {}
        self.names: dict[tuple[str, str], Any] = {}
        """Each step, arbiter and workflow by kind and name, in the order of first use."""
        self.placements: dict[Any, Placement] = {}
        """Of each child: a `Workflow`, or `ThisWorkflow`."""
        self.bindings: dict[int, tuple[plan.Param, Binding]] = {}
        """By the `id` of the parameter."""
        self.launches: list[dict[str, Any]] = []
        """The answer's type by branch name, of each launch that an arbiter could judge."""
        self.step_needs: list[Any] = []
        """What each step asks for, in flow order."""
        self.written: set[Slot] = set()
        self.given: set[Any] = set()
        """Every variant that a start, a step or an item gives."""
        self.optional_inputs: list[tuple[Need, Place]] = []
        """The inputs that may be absent."""
        self.undos: dict[str, PlannedUndo] = {}
        """By the name of the action or tool."""

    def site(self) -> int:
        self.sites += 1
        return self.sites

    def report(self, place: Place, code: str, message: str, fix: str, *, is_style: bool = False) -> None:
        file, line = place.location.file, place.location.line
        found = Diagnostic(code=code, message=message, fix=fix, path=place.path, file=file, line=line)
        same_problem = code, message, place.location, step_name(place.path)
        (self.style if is_style else self.diagnostics).setdefault(same_problem, found)

    def report_binding(self, place: Place, code: str, message: str, fix: str) -> None:
        if not self.has_unknown_type:
            self.report(place, code, message, fix)

    def identify(self, given: Any) -> Any:
        """The one object that stands for a step or a sub-path throughout this workflow."""
        if isinstance(given, Builder):
            return given.chain
        return given if isinstance(given, Step) or not is_step(given) else self.known.instance(given, PydanticAgent)

    def note_writes(self, slots: Iterable[Slot], variants: Iterable[Any] = ()) -> None:
        self.written.update(slots)
        self.given.update(variants)

    def note_unknown_type(self) -> None:
        self.has_unknown_type = True

    def add_child(self, place: Place, child: Step, placement: Placement) -> None:
        self.claim_name(place, "workflow", child.name, child)
        if child is ThisWorkflow and self.known.max_depth is None:
            message = "the workflow launches itself, and nothing bounds how deep"
            self.report(place, "graph.missing-max-depth", message, "write Workflow(..., max_depth=3)")
        if (first := self.placements.setdefault(child, placement)) != placement:
            message = f"{child.name} is placed on {placement!r} here, and on {first!r} elsewhere"
            self.report(place, "flow.conflicting-placement", message, "give it the same placement= everywhere")

    def claim_name(self, place: Place, kind: str, name: str, owner: object) -> None:
        """The journal, scripts and spend reports go by name, so two steps may not share one."""
        if self.names.setdefault((kind, name), owner) is not owner:
            message = f"two different {kind}s are named {name!r}"
            self.report(place, "name.duplicate", message, "give one of them another name, or use one object for both")

    def signature(self, place: Place, function: Callable[..., Any], local_names: Mapping[str, Any]) -> Signature | None:
        key = function if function.__hash__ is not None else id(function)
        if key not in self.known.signatures:
            try:
                self.known.signatures[key] = signature_of(function, local_names)
            except Exception as error:
                fix = "define or import the type before the function, and not only under TYPE_CHECKING"
                self.report(place, "type.unresolved", f"an annotation cannot be read: {error}", fix)
                return None
        return self.known.signatures[key]

    def codec(self, place: Place, what: str, annotation: Any, *, needs_schema: bool = False) -> Codec | None:
        if not is_annotation(annotation):
            message, fix = f"{what} is {annotation!r}, which is not a type", "pass the class itself"
        elif reason := why_unstorable(annotation, needs_schema=needs_schema):
            message = f"{what} is {type_name(annotation)}, which cannot be stored as JSON ({reason})"
            fix = "use a Pydantic model, a dataclass or a JSON type; pass live objects through App(deps=)"
        else:
            return codec_for(annotation)
        self.report(place, "type.unstorable", message, fix)
        return None


class Keys:
    """Makes names unique among themselves. No user's name contains `#`."""

    def __init__(self) -> None:
        self._uses: dict[str, int] = {}

    def unique(self, name: str) -> str:
        uses = self._uses[name] = self._uses.get(name, 0) + 1
        return name if uses == 1 else f"{name}#{uses}"
