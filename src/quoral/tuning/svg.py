"""Draws cost against accuracy as an SVG image."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from html import escape

from quoral.results.render.wording import one_line
from quoral.tuning.report import Score, Tuning

_WIDTH, _HEIGHT = 1120, 500
_LEFT, _RIGHT, _TOP, _BOTTOM = 76, 610, 76, 436
_LEGEND, _LEGEND_CHARACTERS, _LINE = 670, 54, 16
_DIRECTIONS = ((0, -1), (0, 1), (-1, 0), (1, 0), (-0.7, -0.7), (0.7, 0.7))
_INK, _MUTED, _GRID, _POINT, _CHOSEN, _SINGLE = "#1f2328", "#59636e", "#e4e7eb", "#2f6fb3", "#c2500e", "#7a828c"


class _Axis:
    """Maps values to pixels, between round ticks."""

    def __init__(self, low: float, high: float, start: float, end: float) -> None:
        rough = (high - low) / 6
        power: float = 10 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        self.ticks = [count * step for count in range(math.floor(low / step), math.ceil(high / step) + 1)]
        self._start, self._end = start, end

    def __call__(self, value: float) -> float:
        first, last = self._scaled(self.ticks[0]), self._scaled(self.ticks[-1])
        return round(self._start + (self._scaled(value) - first) / (last - first) * (self._end - self._start), 1)

    def _scaled(self, value: float) -> float:
        return value


class _LogAxis(_Axis):
    """For costs that lie a factor of tens apart."""

    def __init__(self, low: float, high: float, start: float, end: float) -> None:
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        self.ticks = [10.0**power for power in powers]
        self._start, self._end = start, end

    def _scaled(self, value: float) -> float:
        return math.log(value)


def plot(tuning: Tuning) -> str:
    """Draw cost against accuracy, with the frontier, each single step and the recommendation, as SVG.

    Args:
        tuning: What `tune` gave.
    """
    # Points carry numbers and the legend carries names, since the best ones lie close together.
    scores = sorted(tuning.scores, key=lambda score: score.cost)
    chosen = _recommended(tuning)
    labels = [_label(tuning, score) for score in scores]
    floor, goal = _floor(tuning)
    levels = [floor, *(score.accuracy for score in scores), *(chosen.interval if chosen else ())]
    low, high = scores[0].cost, scores[-1].cost
    x = _LogAxis(low, high, _LEFT, _RIGHT) if high > 20 * low > 0 else _Axis(0, high or 1, _LEFT, _RIGHT)
    y = _Axis(max(0, min(levels) - 0.5), min(100, max(levels) + 0.5), _BOTTOM, _TOP)
    line = " ".join(f"{x(score.cost)},{y(score.accuracy)}" for score in _frontier(tuning, scores))
    title = f"Cost against {tuning.measure}"
    height = max(_HEIGHT, _TOP + sum(_LINE * len(lines) + 6 for lines in labels) + 60)
    subtitle = f"{tuning.scored_questions:,} questions, up to {tuning.width:,} answers each. Bars are 95% intervals."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" '
        f'height="{height}" role="img" font-family="system-ui, sans-serif" font-size="13">',
        f'<title>{title}</title><rect width="100%" height="100%" fill="#fff"/>',
        _text(_LEFT, 30, title, 'font-size="17" font-weight="600"'),
        _text(_LEFT, 51, subtitle, fill=_MUTED),
        *_frame(tuning, x, y),
        _dashes(_LEFT, _RIGHT, y(floor)),
        f'<polyline points="{line}" fill="none" stroke="{_POINT}"/>',
        *(_bar(score, x, y) for score in scores),
        *_points(scores, chosen, x, y),
        *_legend(scores, labels, chosen, goal),
        "</svg>\n",
    ]
    return "\n".join(parts)


def _recommended(tuning: Tuning) -> Score | None:
    """The recommended panel's row. One call is one row, however its threshold is written."""
    rows = [score for score in reversed(tuning.scores) if score.panel == tuning.panel]
    return next(iter(rows or [score for score in tuning.scores if score.name == str(tuning.panel)]), None)


def _frontier(tuning: Tuning, scores: Sequence[Score]) -> Iterator[Score]:
    """Each panel that is more accurate than all cheaper ones. Panels that decide different shares are not compared."""
    best = -1.0
    for score in scores if tuning.max_error is None else ():
        if score.role in ("frontier", "single") and score.accuracy > best:
            best = score.accuracy
            yield score


def _label(tuning: Tuning, score: Score) -> list[str]:
    """The lines of its entry in the legend."""
    calls = f", {score.calls:.1f} calls" if score.role == "frontier" else ""
    decided = "" if tuning.max_error is None else f", decides {score.decided:.0f}%"
    return textwrap.wrap(one_line(score.name, 2000) + calls + decided, _LEGEND_CHARACTERS, break_on_hyphens=False)


def _bar(score: Score, x: _Axis, y: _Axis) -> str:
    bottom, top = (min(_BOTTOM, max(_TOP, y(end))) for end in score.interval)
    return f'<path d="M{x(score.cost)} {top}V{bottom}" stroke="{_SINGLE}" stroke-opacity="0.35"/>'


def _floor(tuning: Tuning) -> tuple[float, str]:
    """The level of the dashed line, and its name."""
    if tuning.max_error is not None:
        return 100 * (1 - tuning.max_error), f"tolerated error: {tuning.max_error:g}"
    name = tuning.scores[0].name if tuning.loss is None else f"tolerated loss: {tuning.loss:g}"
    return max(0.0, tuning.scores[0].accuracy - (tuning.loss or 0)), name


def _colour(score: Score, chosen: Score | None) -> str:
    return _CHOSEN if score is chosen else _SINGLE if score.role == "single" else _POINT


def _frame(tuning: Tuning, x: _Axis, y: _Axis) -> Iterator[str]:
    for tick in x.ticks:
        yield f'<path d="M{x(tick)} {_TOP}V{_BOTTOM}" stroke="{_GRID}"/>'
        yield _text(x(tick), _BOTTOM + 24, _number(tick), 'text-anchor="middle"', _MUTED)
    for tick in y.ticks:
        yield f'<path d="M{_LEFT} {y(tick)}H{_RIGHT}" stroke="{_GRID}"/>'
        yield _text(_LEFT - 14, y(tick) + 4, _number(tick), 'text-anchor="end"', _MUTED)
    unit = "US dollars" if tuning.cost_unit == "usd" else tuning.cost_unit
    yield _text((_LEFT + _RIGHT) / 2, _BOTTOM + 48, f"Mean {unit} for a question", 'text-anchor="middle"')
    measure = "Accuracy (%)" if tuning.has_gold else "Agreement with the full vote (%)"
    measure = measure if tuning.max_error is None else "Accuracy on the decided questions (%)"
    yield _text(-(_TOP + _BOTTOM) / 2, 22, measure, 'text-anchor="middle" transform="rotate(-90)"')


def _points(scores: Sequence[Score], chosen: Score | None, x: _Axis, y: _Axis) -> Iterator[str]:
    """Each dot, and its number at the nearest spot that covers no dot and no other number."""
    taken = [(x(score.cost), y(score.accuracy)) for score in scores]
    for number, (score, (left, top)) in enumerate(zip(scores, list(taken), strict=True), 1):
        spots = [(left + across * reach, top + down * reach) for reach in (15, 30, 45) for across, down in _DIRECTIONS]
        spot = next((spot for spot in spots if all(math.dist(spot, other) > 14 for other in taken)), spots[0])
        taken.append(spot)
        colour = _colour(score, chosen)
        if math.dist(spot, (left, top)) > 20:
            yield f'<path d="M{left} {top}l{(spot[0] - left) * 0.75:g} {(spot[1] - top) * 0.75:g}" stroke="{colour}"/>'
        yield f'<circle cx="{left}" cy="{top}" r="{6 if score is chosen else 4}" fill="{colour}"/>'
        yield _text(spot[0], spot[1] + 4, str(number), 'text-anchor="middle" font-size="11"', colour)


def _legend(scores: Sequence[Score], labels: Sequence[list[str]], chosen: Score | None, goal: str) -> Iterator[str]:
    top = _TOP + 4
    for number, (score, lines) in enumerate(zip(scores, labels, strict=True), 1):
        style, fill = 'font-weight="600"' * (score is chosen), _colour(score, chosen)
        yield _text(_LEGEND + 14, top, str(number), f'text-anchor="end" {style}', fill)
        for line in lines:
            yield _text(_LEGEND + 24, top, line, style, fill)
            top += _LINE
        top += 6
    yield f'<circle cx="{_LEGEND + 7}" cy="{top + 8}" r="6" fill="{_CHOSEN}"/>'
    yield _text(_LEGEND + 24, top + 12, "recommended", fill=_MUTED)
    yield _dashes(_LEGEND - 2, _LEGEND + 16, top + 30)
    yield _text(_LEGEND + 24, top + 34, goal, fill=_MUTED)


def _dashes(left: float, right: float, top: float) -> str:
    return f'<path d="M{left} {top}H{right}" stroke="{_MUTED}" stroke-dasharray="5 4"/>'


def _text(left: float, top: float, text: str, style: str = "", fill: str = _INK) -> str:
    return f'<text x="{left:g}" y="{top:g}" fill="{fill}" {style}>{escape(text)}</text>'


def _number(value: float) -> str:
    return f"{value:,.9f}".rstrip("0").rstrip(".")
