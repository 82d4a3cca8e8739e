"""The size of one request through all its attempts: what each may use, and what it is charged if nobody says.

An attempt that ends without reported usage gets two figures. The likely one goes into the spend, and is the same with
or without a budget. The budget is charged the other, the most that the attempt can have used.
"""

import math
from collections import defaultdict
from decimal import Decimal
from functools import partial
from weakref import WeakKeyDictionary

from quoral.core.errors import ConfigurationError
from quoral.core.money import Amount, Usage
from quoral.core.providers import ProviderLimits
from quoral.core.runtime import CallConditions
from quoral.flow.steps import Step
from quoral.models.exchange import Backend, Fault, ModelTurn, Progress, Request, ToolResult
from quoral.models.metering.caps import LARGEST_CAP, AnswerSizes, Reservation
from quoral.models.metering.output_limits import CapSearch, OutputLimits, is_bad_request, other_field
from quoral.models.metering.sizing import BYTES_PER_TOKEN, Size

USUAL_OUTPUT_TOKENS = 256
THINKING_TOKENS_PER_SECOND = 200
CAPS_PER_MINUTE = 8
"""Where the cap counts towards tokens per minute, at least this many fit in a minute."""
_USUAL_WINDOWS = [2**power for power in range(9, 19)]


class ModelHistory:
    """What an app has learned of one model."""

    def __init__(self, backend: Backend) -> None:
        self.limits = OutputLimits(backend.output_limit, backend.context_window, counts_cap=backend.counts_cap)
        self.input_factor = 1.0
        """What the estimate of an input is multiplied by, once a prompt has taken nearly as much or more."""
        self.streams: bool | None = None
        """Whether the server takes a streamed request, once that is known."""
        self.costly_failures = 0
        """The requests since the last answer that failed after billed attempts."""
        self._answers: WeakKeyDictionary[Step, defaultdict[bool, AnswerSizes]] = WeakKeyDictionary()

    def answers_to(self, request: Request) -> AnswerSizes:
        """A short call of a tool says nothing of the answer that follows its result, so the two are kept apart."""
        follows_tool = any(isinstance(message, ToolResult) for message in request.messages[-1:])
        return self._answers.setdefault(request.step, defaultdict(AnswerSizes))[follows_tool]


class Allowance:
    def __init__(
        self,
        backend: Backend,
        request: Request,
        conditions: CallConditions,
        history: ModelHistory,
        limits: ProviderLimits,
    ) -> None:
        self._is_capped = any(
            each.limit.usd is not None or each.limit.tokens is not None for each in conditions.budgets
        )
        self._size = Size(request, backend)
        self.traits = self._size.traits
        if self._is_capped and self.traits.budget_problem:
            raise ConfigurationError(self.traits.budget_problem)
        self._backend = backend
        self._conditions = conditions
        self._history = history
        self._answers = history.answers_to(request)
        self._per_minute = limits.tokens_per_minute
        bills = limits.bills_cancelled_calls
        self._is_billed_whole = not backend.stops_on_close if bills is None else bills
        # A call that is cut off can be charged by what arrived only if it was streamed. But a `FallbackModel` judges
        # only whole responses, and a budget must not change which model answers.
        may_be_cut_off = conditions.may_be_cancelled or request.step.timeout is not None
        self._wants_stream = may_be_cut_off or (self._is_capped and not backend.has_fallbacks)
        self._may_stream = backend.can_stream and history.streams is not False
        self._was_streamed = self._has_renamed_cap = self._has_dropped_stream = False
        self._search = CapSearch(history.limits)
        self._cut_at = 0
        self._input_tokens = self._size.likely
        """Exact, once an attempt has been answered."""

    def reservation(self) -> Reservation:
        backend, size, limits = self._backend, self._size, self._history.limits
        planned = Reservation(
            model=backend.model_id,
            price_at=partial(backend.price, is_premium=size.is_premium),
            answers=self._answers,
            traits=self.traits,
            conditions=self._conditions,
            estimated_input=self._estimated_input,
            cap=self.traits.max_tokens,
            cut_at=self._cut_at,
            is_charged_whole=self._is_billed_whole or not (self._may_stream and self._wants_stream),
            counts_towards_rate=limits.counts_cap if self._is_capped else backend.counts_cap,
        )
        if self._is_capped:
            planned.most_input, planned.ceiling, planned.remark = size.most, self._ceiling(), self._remark()
            planned.longest_output = limits.stated_window or backend.longest_output
            if planned.counts_towards_rate and self._per_minute:
                planned.largest = min(self._per_minute // CAPS_PER_MINUTE, LARGEST_CAP)
        return planned

    def streams(self, *, has_listeners: bool) -> bool:
        """Decide whether the attempt that is about to be sent is streamed."""
        self._was_streamed = self._may_stream and (self._wants_stream or has_listeners)
        return self._was_streamed

    def adapts_to(self, fault: Fault, cap: int | None, *, is_last_resort: bool = False) -> bool:
        """Whether `fault` may have refused what Quoral added to the request, and the next attempt will differ."""
        may_be_stream = self._was_streamed and is_bad_request(fault) and not self._history.streams
        if cap is not None and not (may_be_stream and "stream" in str(fault).lower()):
            if not self._has_renamed_cap and (field := other_field(fault)):
                self._backend.cap_field, self._has_renamed_cap = field, True
                return True
            is_lowered = not self.traits.max_tokens and self._search.lowers(fault, cap, is_last_resort=is_last_resort)
            if is_lowered and (self._search.ceiling or 0) > max(self._cut_at, self.traits.thinking_budget):
                return True
        if may_be_stream:
            self._may_stream, self._has_dropped_stream, self._search = False, True, CapSearch(self._history.limits)
        return may_be_stream

    def check_input_was_read(self, usage: Usage | None) -> None:
        """Ollama cuts a long prompt to its window, a power of two, and says nothing. A word is at least one token."""
        if usage is None or not (self._backend.provider == "ollama" or "@http" in self._backend.model_id):
            return
        read = usage.input_tokens
        if any(abs(read - window) <= 8 for window in _USUAL_WINDOWS) and (words := self._size.words) > read:
            said = (
                f"it read only {read:,} tokens of a prompt of {words:,} words. On Ollama, raise OLLAMA_CONTEXT_LENGTH"
            )
            fault = Fault("overflow", said, is_billed=True)
            fault.usage = usage
            raise fault

    def accepts(self, turn: ModelTurn, usage: Usage, cap: int | None) -> bool:
        """Learn from an answer. It is not accepted if it would have gone on but for a cap that a budget set."""
        history = self._history
        self._answers.add(usage.output_tokens)
        if self._was_streamed or self._has_dropped_stream:
            history.streams = self._was_streamed
        if not self._is_capped or cap is None:
            return True
        self._search.note_answer()
        if not usage.is_estimated and not self._size.is_unbounded:
            self._input_tokens = usage.input_tokens
            history.input_factor = max(history.input_factor, 1.1 * usage.input_tokens / self._size.estimate)
        if turn.stop != "length" or (not usage.is_estimated and usage.output_tokens < 0.9 * cap):
            return True  # If it was cut, that was at a limit of the server's own.
        history.limits.forget_guess()
        self._search, self._cut_at = CapSearch(history.limits), cap
        return cap >= (self.traits.max_tokens or self._ceiling() or math.inf)

    def note_cancelled(self, planned: Reservation, progress: Progress) -> None:
        """A step that always loses its race would otherwise cost the budget its large first cap every time."""
        if planned.is_charged_whole:
            self._answers.add(progress.output_bytes // BYTES_PER_TOKEN, is_lost=True)

    def tokens_for_rate(self, planned: Reservation) -> int:
        cap = planned.cap or USUAL_OUTPUT_TOKENS
        return self._size.likely + (cap if planned.counts_towards_rate else min(cap, USUAL_OUTPUT_TOKENS))

    def usage_if_lost(self, planned: Reservation) -> Usage:
        """After a crash nobody knows what the call cost, so the budget is charged all that it reserved."""
        return self._estimate(self._size.likely, self._whole_answer(planned), planned.amount)

    def unreported(self, planned: Reservation, progress: Progress, seconds: float, *, is_finished: bool) -> Usage:
        """What an attempt used, by what arrived of it."""
        thought = int(seconds * THINKING_TOKENS_PER_SECOND) if self.traits.thinks else 0
        written = progress.output_bytes // BYTES_PER_TOKEN + 1
        output, most_output = written + thought, min(2 * written + thought, planned.output_tokens)
        if not is_finished and (self._is_billed_whole or not progress.is_streamed):
            # The provider writes the whole answer although nobody listens.
            output, most_output = max(output, self._whole_answer(planned)), planned.output_tokens
        most_input = progress.input_tokens or min(self._estimated_input(), planned.input_tokens)
        price = planned.price_at(most_input)
        most = Amount(price.most(most_input, most_output) if price else Decimal(0), most_input + most_output, 1)
        return self._estimate(progress.input_tokens or self._size.likely, min(output, planned.cap or output), most)

    def _whole_answer(self, planned: Reservation) -> int:
        usual = self._answers.longest or USUAL_OUTPUT_TOKENS
        return min(usual, planned.cap or usual)

    def _estimate(self, input_tokens: int, output_tokens: int, most: Amount) -> Usage:
        price = self._backend.price(input_tokens)
        usd = price.cost(input_tokens, output_tokens) if price else None
        return Usage(input_tokens, output_tokens, usd=usd, is_estimated=True, most=most if self._is_capped else None)

    def _estimated_input(self) -> int:
        return min(math.ceil(self._size.estimate * self._history.input_factor), self._size.most)

    def _ceiling(self) -> int | None:
        return self._search.ceiling or self._history.limits.ceiling(self._input_tokens)

    def _remark(self) -> str:
        if self._cut_at:
            return f" Its answer was cut short at {self._cut_at:,} tokens."
        thinking = self.traits.thinking_budget
        return self._size.remark + (f" That includes its thinking budget of {thinking:,} tokens." if thinking else "")
