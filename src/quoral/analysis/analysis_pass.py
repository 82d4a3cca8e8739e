"""The state of one reading of a flow.

A step cannot know what to write until every later reader is known, nor a loop its scope until its body
has been read. So the flow is read again until a reading teaches nothing new: twice for a plain chain, and
once more for each level of nesting. Only the last reading's nodes and diagnostics are kept.

A *site* numbers a place in the flow. Every reading visits the same places in the same order.
"""

from collections.abc import Callable, Mapping
from types import NoneType
from typing import Any, Protocol

from msgspec import Struct

from quoral.analysis import plan
from quoral.analysis.annotations import Need, Signature, signature_of
from quoral.analysis.scope import Fact, Origin, Place, Scope
from quoral.analysis.slots import Slot, Slots
from quoral.analysis.storable import why_unstorable
from quoral.core.encoding.codec import Codec, codec_for, type_name
from quoral.core.errors import Diagnostic
from quoral.core.runtime import Placement
from quoral.flow.agents import PydanticAgent
from quoral.flow.builders import Builder
from quoral.flow.functions import is_annotation
from quoral.flow.steps import Step, is_step


class Offering(Struct):
    """A route, as the launch that begins it sees it."""

    choice: Any
    """What identifies it, if a model chooses."""
    optional: list[plan.OptionalBranch] = []


class Read(Struct, frozen=True):
    nodes: tuple[plan.Node, ...]
    goes_on: bool


class PathReader(Protocol):
    def __call__(
        self, survey: "AnalysisPass", target: Any, scope: Scope, place: Place, offering: Offering | None = None
    ) -> Read: ...


class Binding(Struct, frozen=True):
    """What a parameter was bound to, for people to read."""

    label: str
    type: str
    fact: Fact


class Knowledge:
    """What one reading leaves for the next."""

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
        self.instances: dict[int, Any] = {}
        """What stands for each bare agent and each arbiter class, by `id`."""

    @property
    def progress(self) -> object:
        return self.slots.changes, len(self.recursing), self.output


class AnalysisPass:
    def __init__(self, known: Knowledge, read_path: PathReader) -> None:
        self.known = known
        self.slots = known.slots
        self._read_path = read_path
        self.sites = 0
        self.is_blind = False
        """Set once an output's type is unknown. What a later step seems to lack is then not reported."""
        self.diagnostics: dict[object, Diagnostic] = {}
        self.style: dict[object, Diagnostic] = {}
        self.loops: dict[int, tuple[dict[Slot, Fact], tuple[Origin, ...]]] = {}
        self.finishes: dict[str, tuple[int, Codec]] = {}
        self.names: dict[tuple[str, str], Any] = {}
        self.placements: dict[Step, Placement] = {}
        self.model_steps: dict[Step, None] = {}
        self.can_wait = False
        self.bindings: dict[int, tuple[plan.Param, Binding]] = {}
        """By the `id` of the parameter."""
        self.launches: list[dict[str, Any]] = []
        """The answer's type by branch name, of each launch that an arbiter could judge."""
        self.first_needs: list[Any] = []
        """What each step asked for, in the order of reading."""
        self.written: set[Slot] = set()
        self.given: set[Any] = set()
        """Every variant that a start, a step or an item gives."""
        self.awaited: list[tuple[Need, Place]] = []
        """The inputs that may be absent."""

    def read_path(self, target: Any, scope: Scope, place: Place, offering: Offering | None = None) -> Read:
        """Read a step or a sub-path, and leave `scope` as it is at its end."""
        return self._read_path(self, target, scope, place, offering)

    def site(self) -> int:
        self.sites += 1
        return self.sites

    def report(self, place: Place, code: str, message: str, fix: str, *, is_style: bool = False) -> None:
        file, line = place.location.file, place.location.line
        found = Diagnostic(code=code, message=message, fix=fix, path=place.path, file=file, line=line)
        same_problem = code, message, place.location, place.path.rpartition("/")[2].partition("#")[0]
        (self.style if is_style else self.diagnostics).setdefault(same_problem, found)

    def report_binding(self, place: Place, code: str, message: str, fix: str) -> None:
        if not self.is_blind:
            self.report(place, code, message, fix)

    def identify(self, given: Any) -> Any:
        """The one object that stands for a step or a sub-path throughout this workflow."""
        if isinstance(given, Builder):
            return given.chain
        if isinstance(given, Step) or not is_step(given):
            return given
        if id(given) not in self.known.instances:
            self.known.instances[id(given)] = PydanticAgent(given)
        return self.known.instances[id(given)]

    def claim_name(self, place: Place, kind: str, name: str, owner: object) -> None:
        """Records, scripts and spend go by name, so two steps may not share one."""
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
            self.report(
                place, "type.unstorable", f"{what} is {annotation!r}, which is not a type", "pass the class itself"
            )
            return None
        if reason := why_unstorable(annotation, needs_schema=needs_schema):
            message = f"{what} is {type_name(annotation)}, which cannot be stored as JSON ({reason})"
            fix = "use a Pydantic model, a dataclass or a JSON type; pass live objects through App(deps=)"
            self.report(place, "type.unstorable", message, fix)
            return None
        return codec_for(annotation)


class Keys:
    """Makes names unique among themselves. No user's name contains `#`."""

    def __init__(self) -> None:
        self._uses: dict[str, int] = {}

    def unique(self, name: str) -> str:
        uses = self._uses[name] = self._uses.get(name, 0) + 1
        return name if uses == 1 else f"{name}#{uses}"
