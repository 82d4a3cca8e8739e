"""Draws a workflow's outline as a Mermaid flowchart."""

import re

from quoral.cli.describe.outline import Entry, FlowOutline, Part

_SHAPES = {"start": "([{}])", "finish": "([{}])", "switch": "{{{}}}", "router": "{{{}}}", "workflow": "[[{}]]"}

Exit = tuple[str, str]
"""A box from which the flow goes on, and the arrow to draw from it."""


def mermaid(outline: FlowOutline) -> str:
    """The source of a flowchart of `outline`."""
    chart = _Chart()
    for start in outline.starts:
        chart.path(start, [(chart.box("start", f"start {start.label}", []), "-->")])
    return "\n".join(["flowchart TD", *(f"    {line}" for line in chart.lines)])


class _Chart:
    def __init__(self) -> None:
        self.lines: list[str] = []

    def box(self, kind: str, text: str, entrances: list[Exit]) -> str:
        name = f"n{len(self.lines)}"
        self.lines.append(name + _SHAPES.get(kind, "[{}]").format(_quoted(text)))
        self.lines += [f"{source} {arrow} {name}" for source, arrow in entrances]
        return name

    def path(self, part: Part, exits: list[Exit]) -> list[Exit]:
        for entry in part.nodes:
            exits = self._entry(entry, exits)
        return exits

    def _entry(self, entry: Entry, entrances: list[Exit]) -> list[Exit]:
        box = self.box(entry.kind, f"{entry.kind} {entry.label}".strip(), entrances)
        if entry.join:
            ends = self._fan(box, entry, "branch")
            for either in entry.accepted_by:
                ends = [(self.box("router", f"accepted by {' or '.join(either)}", ends), "-->")]
            box = self.box("join", entry.join, ends)
        exits = [(box, "-->")] * (entry.kind != "finish")
        if any(part.role in ("case", "route", "group") for part in entry.paths):
            exits = self._fan(box, entry, "case", "route", "group")
        elif entry.kind == "loop" and (exits := self._fan(box, entry, "body")):
            again = self.box("router", "again?", exits)
            self.lines.append(f"{again} -->|yes| {box}")
            exits = [(again, "-->|no|")]
        return exits + self._fan(box, entry, "handler", arrow="-.->")

    def _fan(self, box: str, entry: Entry, *roles: str, arrow: str = "-->") -> list[Exit]:
        parts = (part for part in entry.paths if part.role in roles)
        return [end for part in parts for end in self.path(part, [(box, arrow + _edge_label(part))])]


def _edge_label(part: Part) -> str:
    repeats_the_box = part.role == "branch" and part.nodes[-1].label == part.label
    return "" if repeats_the_box or not part.label else f"|{_quoted(part.label)}|"


def _quoted(text: str) -> str:
    """Mermaid reads `#NN;` as a character, so no name can end its label or add markup."""
    return '"' + re.sub(r"[^\w ,.=()?-]", lambda found: f"#{ord(found[0])};", text) + '"'
