"""What `quoral tune` prints for people."""

from collections.abc import Iterator

from quoral.cli.output import print_table
from quoral.results.render.wording import count_of, one_line, plain
from quoral.tuning.answers import Unit
from quoral.tuning.report import FEWEST_QUESTIONS, Score, Tuning

_NAME_WIDTH = 72


def print_report(tuning: Tuning) -> None:
    """The table, the recommendation in words, and the flow to paste."""
    questions, answers = count_of(tuning.questions, "question"), count_of(tuning.width, "answer")
    print(f"{questions}, {answers} each, in {count_of(tuning.draws, 'order')}\n")
    latency = f"latency ({tuning.latency_unit})" if tuning.latency_unit else "latency"
    last = "loss (95%)" if tuning.max_error is None else "decided"
    scores = sorted(tuning.scores, key=lambda score: (score.role == "single", score.cost))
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
        if panel.is_one_call:
            yield "Its first answer decides, so only a question that gets no answer is handed over."
    else:
        if tuning.max_cost is None:
            yield f"Recommended: the cheapest within {tuning.loss:g} points of the {reference.name}."
        else:
            yield f"Recommended: the most accurate at {_cost(tuning, tuning.max_cost)} a question."
        yield from _reference(tuning)
        yield (
            f"On questions that it did not see, this way of choosing had {score.accuracy:.1f}% {tuning.measure} "
            f"({low:.1f} to {high:.1f}), a loss of {_loss(score)} points."
        )
        yield from _one_call(tuning, score)
        yield from _more_accurate(tuning, score)
    cost = "" if tuning.cost_unit == "calls" else f", for {_cost(tuning, score.cost)}"
    if tuning.max_error is None and 0 < 1.05 * score.cost < reference.cost:
        cost += f", {reference.cost / score.cost:.1f}x less than the {reference.name}"
    yield f"This panel makes {score.calls:.1f} calls a question{cost} (keep your key=):\n"
    yield f"    {panel.parallel_line}\n    {panel.join_line}"
    if not panel.or_plurality:
        yield "    .on_join_error(QuorumNotReachedError, to(review))  # A person's Question, or a stronger model."


def _reference(tuning: Tuning) -> Iterator[str]:
    reference = tuning.scores[0]
    own = next((score for score in tuning.scores if score.role == "single" and score.panel == reference.panel), None)
    if own is None or not tuning.has_gold:
        return
    yield f"The {reference.name} is the row {own.name!r}, at {own.accuracy:.1f}%."
    if abs(own.accuracy - reference.accuracy) >= 0.05:
        yield (
            "Being the best here is partly luck. Picked without the questions that score it, the best step has "
            f"{reference.accuracy:.1f}%, and losses count from that."
        )


def _more_accurate(tuning: Tuning, chosen: Score) -> Iterator[str]:
    gains = [
        score
        for score in tuning.scores
        if score.role == "frontier" and score.cost > chosen.cost and chosen.loss - score.loss > (score.margin or 0)
    ]
    if gains and tuning.loss is not None and tuning.has_gold:
        best = max(gains, key=lambda score: score.accuracy)
        yield f"A panel for {_cost(tuning, best.cost)} reaches {best.accuracy:.1f}%. To aim that high, use --max-cost."


def _one_call(tuning: Tuning, chosen: Score) -> Iterator[str]:
    if tuning.loss is None:
        return
    if tuning.questions < FEWEST_QUESTIONS:
        yield "So few questions cannot show whether one call is as good as a vote."
        return
    if chosen.panel.is_one_call:
        if chosen.loss - (chosen.margin or 0) <= tuning.loss:
            step, reference = chosen.panel.branches[0] or "the model", tuning.scores[0].name
            yield f"One call of {step} is as good as the {reference}, as far as these questions can tell."
        return
    alone = [score for score in tuning.scores if score.panel.is_one_call and score.role in ("single", "rule")]
    if rivals := [score for score in alone if score.loss <= tuning.loss and score.cost < chosen.cost]:
        rival = min(rivals, key=lambda score: score.cost)
        yield (
            f"One call of {rival.panel.branches[0] or 'the model'} is as good on these questions, for "
            f"{_cost(tuning, rival.cost)}. That may be luck; more labels would tell."
        )


def _refusal(tuning: Tuning) -> Iterator[str]:
    if tuning.max_error is None:
        yield f"No panel is recommended from {tuning.questions:,} questions that are not a random sample."
        yield f"Label at least {tuning.more_labels:,} more, or give labels for a random sample with --gold."
        return
    yield f"These {tuning.questions:,} labels cannot support --max-error {tuning.max_error:g} for any panel."
    if tuning.unmatched_labels:
        yield (
            f"Check the labels first: {tuning.unmatched_labels:,} ({tuning.unmatched_labels / tuning.questions:.1%}) "
            "match no answer, so every panel is wrong on them."
        )
    if tuning.more_labels is not None:
        yield f"About {tuning.more_labels:,} more labels would do, if the panels go on as they have."
    elif not tuning.unmatched_labels:
        yield "No panel errs less often than that on them, so more labels are unlikely to help."
        yield "If a step was left out, record its missing answers. Otherwise, add a stronger model."


def _short_name(score: Score) -> str:
    """A long list of steps is cut, and the threshold after it is kept."""
    steps, comma, rule = score.name.partition(", ")
    ending = one_line(rule, _NAME_WIDTH // 2)
    return one_line(steps, _NAME_WIDTH - len(comma + ending)) + comma + ending


def _row(tuning: Tuning, score: Score) -> list[str]:
    return [
        _short_name(score),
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
