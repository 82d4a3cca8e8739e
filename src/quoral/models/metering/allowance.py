"""The size of one request through all its attempts: what each may use, and what it is charged if nobody says."""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from weakref import WeakKeyDictionary

from quoral.core.errors import ConfigurationError
from quoral.core.money import Usage
from quoral.core.providers import ProviderLimits
from quoral.core.runtime import StepRuntime
from quoral.flow.steps import Step
from quoral.models.exchange import Backend, ModelTurn, Progress, Request, ToolResult
from quoral.models.metering.caps import LARGEST_CAP, LARGEST_CAP_WITH_FALLBACKS, THINKING_FACTOR, Answers, Bid
from quoral.models.metering.output_limits import OutputLimits, other_field, refuses_stream
from quoral.models.metering.retries import Fault
from quoral.models.metering.sizing import BYTES_PER_TOKEN, Size

USUAL_OUTPUT_TOKENS = 256
THINKING_TOKENS_PER_SECOND = 200
CAPS_PER_MINUTE = 8
"""Where the cap counts towards tokens per minute, at least this many fit in a minute."""
_CAP_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "n", "best_of")
"""What a provider would obey in place of the output cap, or multiply it by."""


class ModelHistory:
    """What an app has learned of one model."""

    def __init__(self, backend: Backend) -> None:
        self.limits = OutputLimits(backend.output_limit, backend.context_window, counts_cap=backend.counts_cap)
        self.input_factor = 1.0
        """What the close estimate is multiplied by, once a prompt has taken nearly as much or more."""
        self._answers: WeakKeyDictionary[Step, defaultdict[bool, Answers]] = WeakKeyDictionary()

    def answers_to(self, request: Request) -> Answers:
        """A short call of a tool says nothing of the answer that follows its result, so the two are kept apart."""
        follows_tool = any(isinstance(message, ToolResult) for message in request.messages[-1:])
        return self._answers.setdefault(request.step, defaultdict(Answers))[follows_tool]


class Allowance:
    def __init__(
        self, backend: Backend, request: Request, runtime: StepRuntime, history: ModelHistory, limits: ProviderLimits
    ) -> None:
        self.is_capped = any(line.limit.usd is not None or line.limit.tokens is not None for line in runtime.budgets)
        self._settings = settings = request.brief.settings
        if self.is_capped:
            _check_cap_holds(backend.extra_body(settings))
        self._backend = backend
        self._history = history
        self._size = Size(request, backend)
        self._answers = history.answers_to(request)
        self._own_cap: int | None = settings.get("max_tokens") or backend.max_tokens
        self._is_racing = runtime.may_be_cancelled
        self._per_minute = limits.tokens_per_minute
        bills = limits.bills_cancelled_calls
        self._is_billed_whole = not backend.stops_on_close if bills is None else bills
        self._cut_at = 0
        self._billed_input = 0
        """The exact size of the input, once an attempt has been answered."""
        self._accepted: int | None = None
        """The cap that the server's last refusal leaves."""
        self._has_renamed_cap = self._has_stopped_streaming = False

    def bid(self) -> Bid:
        backend, size, own = self._backend, self._size, self._own_cap
        bid = Bid(
            model=backend.model_id,
            price_at=partial(backend.price, is_premium=size.is_premium),
            answers=self._answers,
            most_input=0,
            close_input=self._close_input,
            own_cap=own,
            cap=own,
            thinks=backend.thinks(self._settings),
            counts_towards_rate=self._history.limits.counts_cap if self.is_capped else backend.counts_cap,
        )
        if self.is_capped:
            bid.most_input, bid.ceiling, bid.largest = size.most, self._ceiling(), self._largest(bid)
            bid.cut_at, bid.thinking_budget = self._cut_at, backend.thinking_budget(self._settings)
            bid.is_racing, bid.is_charged_whole = self._is_racing, self._is_billed_whole or not backend.can_stream
            bid.remark = self._remark(bid)
        return bid

    def adapts_to(self, fault: Fault, bid: Bid) -> bool:
        """Whether `fault` refused the stream, the cap or its name, and the next attempt will differ."""
        if not self._has_stopped_streaming and refuses_stream(fault):
            self._backend.can_stream, self._has_stopped_streaming = False, True
            return True
        if bid.cap is None:
            return False
        if not self._has_renamed_cap and (field := other_field(fault)):
            self._backend.cap_field, self._has_renamed_cap = field, True
            return True
        lower = None if self._own_cap else self._history.limits.learn(fault, bid.cap)
        if lower is None or lower <= max(self._cut_at, bid.thinking_budget):
            return False
        self._accepted = lower
        return True

    def accepts(self, turn: ModelTurn, usage: Usage, bid: Bid) -> bool:
        """Learn from an answer. It is not accepted if it would have gone on but for a cap that a budget set."""
        self._answers.add(usage.output_tokens)
        if not self.is_capped:
            return True
        if not usage.is_estimated and not self._size.is_unbounded:
            self._billed_input = usage.input_tokens
            history = self._history
            history.input_factor = max(history.input_factor, 1.1 * usage.input_tokens / self._size.close)
        if turn.stop != "length" or bid.cap is None or bid.cap >= (self._own_cap or self._ceiling() or math.inf):
            return True
        if not usage.is_estimated and usage.output_tokens < 0.9 * bid.cap:
            return True  # The server stopped at a limit of its own.
        self._cut_at = bid.cap
        return False

    def note_cancelled(self, bid: Bid, progress: Progress) -> None:
        """A step that always loses its race would otherwise be charged its large first cap every time."""
        if bid.is_charged_whole:
            self._answers.add(progress.output_bytes // BYTES_PER_TOKEN)

    def tokens_for_rate(self, bid: Bid) -> int:
        return self._size.likely + (bid.cap if bid.cap and bid.counts_towards_rate else _usual_output(bid))

    def cost_if_lost(self, bid: Bid) -> Usage:
        """After a crash nobody knows what the call cost, so under a budget it then costs all that it reserved."""
        if not self.is_capped:
            return self._estimate(self._size.likely, _usual_output(bid))
        return Usage(bid.input_tokens, bid.cap or 0, usd=bid.amount.usd if bid.price else None, is_estimated=True)

    def unreported(self, bid: Bid, progress: Progress, seconds: float, *, is_finished: bool) -> Usage:
        """What an attempt used, by what arrived of it. Under a budget it errs on the high side."""
        output = progress.output_bytes // (BYTES_PER_TOKEN // 2 if self.is_capped else BYTES_PER_TOKEN) + 1
        if bid.thinks:
            output += int(seconds * THINKING_TOKENS_PER_SECOND)
        if not is_finished and (self._is_billed_whole or not progress.is_streamed):
            # The provider writes the whole answer although nobody listens.
            whole = self._answers.longest or USUAL_OUTPUT_TOKENS
            output = bid.cap if self.is_capped and bid.cap else max(output, whole)
        guess = self._size.likely
        if self.is_capped:
            guess = min(math.ceil(self._size.cautious * self._history.input_factor), bid.input_tokens)
        return self._estimate(progress.input_tokens or guess, min(output, bid.cap or output))

    def _estimate(self, input_tokens: int, output_tokens: int) -> Usage:
        price = self._backend.price(input_tokens)
        usd = price.cost(input_tokens, output_tokens) if price else None
        return Usage(input_tokens, output_tokens, usd=usd, is_estimated=True)

    def _close_input(self) -> int:
        return min(math.ceil(self._size.close * self._history.input_factor), self._size.most)

    def _ceiling(self) -> int | None:
        return self._accepted or self._history.limits.ceiling(self._billed_input or self._size.cautious)

    def _largest(self, bid: Bid) -> int:
        if bid.counts_towards_rate and self._per_minute:
            return min(self._per_minute // CAPS_PER_MINUTE, LARGEST_CAP)
        if self._backend.has_fallbacks:
            return LARGEST_CAP_WITH_FALLBACKS * (THINKING_FACTOR if bid.thinks else 1)
        return LARGEST_CAP

    def _remark(self, bid: Bid) -> str:
        if self._cut_at:
            return f" Its answer was cut short at {self._cut_at:,} tokens."
        if self._size.is_unbounded:
            return " A recording, link, built-in tool or file of unknown length reserves the whole context window."
        return f" That includes its thinking budget of {bid.thinking_budget:,} tokens." if bid.thinking_budget else ""


def _usual_output(bid: Bid) -> int:
    return min(bid.cap or USUAL_OUTPUT_TOKENS, USUAL_OUTPUT_TOKENS)


def _check_cap_holds(extra_body: Mapping[str, object]) -> None:
    for field in _CAP_FIELDS:
        if extra_body.get(field, 1) != 1:
            raise ConfigurationError(
                f"extra_body sets {field!r}, which would let a call pass its budget. "
                'Remove it; the output cap is settings={"max_tokens": ...}'
            )
