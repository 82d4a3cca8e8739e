"""What `quoral tune` prints for people."""

from collections.abc import Iterator

from quoral.cli.output import print_table
from quoral.results.render.wording import count_of, one_line, plain
from quoral.tuning.answers import Unit
from quoral.tuning.report import Score, Tuning


def print_report(tuning: Tuning) -> None:
    """The table, the recommendation in words, and the flow to paste."""
    questions, answers = count_of(tuning.questions, "question"), count_of(tuning.width, "answer")
    print(f"{questions}, {answers} each, in {count_of(tuning.draws, 'order')}\n")
    latency = f"latency ({tuning.latency_unit})" if tuning.latency_unit else "latency"
    last = "loss (95%)" if tuning.max_error is None else "decided"
    singles = {score.name for score in tuning.scores if score.role == "single"}
    scores = [score for score in tuning.scores if score.role == "single" or score.name not in singles]
    scores.sort(key=lambda score: (score.role == "single", score.cost))
    headers = ["panel", "calls", f"cost ({tuning.cost_unit})", latency, tuning.measure, last]
    print_table(headers, [_row(tuning, score) for score in scores])
    lines = _recommendation(tuning, tuning.held_out) if tuning.held_out else _refusal(tuning)
    print(plain("\n".join(["", *lines])))


def _recommendation(tuning: Tuning, score: Score) -> Iterator[str]:
    panel, reference, (low, high) = score.panel, tuning.scores[0], score.interval
    if tuning.max_error is not None:
        yield f"With 90% confidence, at most {100 * tuning.max_error:g}% of what this panel decides is wrong."
        yield (
            f"On {count_of(tuning.scored_questions, 'question')} that the search did not see, it decides "
            f"{score.decided:.1f}%, and {100 - score.accuracy:.1f}% of those are wrong."
        )
    else:
        if tuning.max_cost is None:
            yield f"Recommended: the cheapest within {tuning.loss:g} points of the {reference.name}."
        else:
            yield f"Recommended: the most accurate at {_cost(tuning, tuning.max_cost)} a question."
        saving = f", {reference.cost / score.cost:.1f}x less" if 0 < 1.05 * score.cost < reference.cost else ""
        yield (
            f"On questions that the choice did not see: {score.accuracy:.1f}% {tuning.measure} ({low:.1f} to "
            f"{high:.1f}), a loss of {_loss(score)} points, for {_cost(tuning, score.cost)}{saving}."
        )
        yield from _one_call(tuning, score)
    cost = "" if tuning.cost_unit == "calls" else f", for {_cost(tuning, tuning.panel_cost or 0)}"
    yield f"This panel makes {tuning.panel_calls:.1f} calls a question{cost} (keep your key=):\n"
    yield f"    {panel.parallel_line}\n    {panel.join_line}"
    if not panel.or_plurality:
        yield "    .on_join_error(QuorumNotReachedError, to(review))  # A person's Question, or a stronger model."


def _one_call(tuning: Tuning, chosen: Score) -> Iterator[str]:
    if tuning.loss is None:
        return
    if chosen.panel.is_one_call:
        yield f"One call of {chosen.panel.branches[0] or 'the model'} is as good: a vote would gain too little."
        return
    alone = [score for score in tuning.scores if score.panel.is_one_call and score.role in ("single", "rule")]
    if rivals := [score for score in alone if score.loss <= tuning.loss and score.cost < chosen.cost]:
        rival = min(rivals, key=lambda score: score.cost)
        yield (
            f"One call of {rival.panel.branches[0] or 'the model'} is as good on these questions, for "
            f"{_cost(tuning, rival.cost)}. That may be luck; more labels would tell."
        )


def _refusal(tuning: Tuning) -> Iterator[str]:
    yield f"These {tuning.questions:,} labels cannot support --max-error {tuning.max_error:g} for any panel."
    if tuning.more_labels is None:
        yield "No panel errs less often than that on them, so more labels are unlikely to help; add a stronger model."
    else:
        yield f"About {tuning.more_labels:,} more labels would, if the panels go on as they have."


def _row(tuning: Tuning, score: Score) -> list[str]:
    return [
        one_line(score.name, 72),
        f"{score.calls:.1f}",
        _amount(score.cost, tuning.cost_unit),
        "unknown" if score.latency is None else _amount(score.latency, tuning.latency_unit),
        f"{score.accuracy:.1f}%",
        _loss(score) if tuning.max_error is None else f"{score.decided:.1f}%",
    ]


def _loss(score: Score) -> str:
    return f"{score.loss:z.2f}" + ("" if score.margin is None else f" +/- {score.margin:.2f}")


def _cost(tuning: Tuning, value: float) -> str:
    amount = _amount(value, tuning.cost_unit)
    return f"${amount}" if tuning.cost_unit == "usd" else f"{amount} {tuning.cost_unit}"


def _amount(value: float, unit: Unit | None) -> str:
    return format(value, {"usd": ".6f", "tokens": ",.0f", "seconds": ",.2f"}.get(unit or "", ".1f"))
