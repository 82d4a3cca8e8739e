"""The size of one request through all its attempts: what each may use, and what it is charged if nobody says.

An attempt that ends without reported usage gets two figures. The likely one goes into the spend, and is the same with
or without a budget. The budget is charged the other, the most that the attempt can have used.
"""

import math
from functools import partial

from quoral.core.errors import ConfigurationError
from quoral.core.money import Amount, Usage
from quoral.core.providers import ProviderLimits
from quoral.core.runtime import CallConditions
from quoral.models.exchange import Backend, Fault, ModelTurn, Progress, Request
from quoral.models.metering.caps import LARGEST_CAP, Reservation
from quoral.models.metering.history import ModelHistory
from quoral.models.metering.output_limits import CapSearch, is_bad_request, other_field
from quoral.models.metering.sizing import BYTES_PER_TOKEN, Size

USUAL_OUTPUT_TOKENS = 256
UNSHOWN_TOKENS = 64
"""A stream leaves out this much of an answer that had no thinking: markers, and the names of tools."""
SHORT_ANSWERS_TO_TRUST = 16
"""After so many short answers in a row, a step that only a failure can cancel is no longer streamed."""
CAPS_PER_MINUTE = 8
"""Where the cap counts towards tokens per minute, at least this many fit in a minute."""
_USUAL_WINDOWS = [2**power for power in range(9, 19)]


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
        # Where only a failure cancels a call, hanging up on a short answer saves less than its stream costs.
        is_brief = self._answers.short_in_a_row >= SHORT_ANSWERS_TO_TRUST and limits.stall_timeout is None
        may_lose = conditions.may_be_cancelled and (conditions.is_racing or self._is_capped or not is_brief)
        may_lose &= conditions.is_racing or not backend.has_fallbacks
        may_be_cut_off = may_lose or request.step.timeout is not None
        self._wants_stream = may_be_cut_off or (self._is_capped and not backend.has_fallbacks)
        self._may_stream = backend.can_stream and history.streams is not False
        self._was_streamed = self._has_renamed_cap = self._has_dropped_stream = False
        self._search = CapSearch(history.limits)
        self._cut_at = 0
        self._input_tokens = self._size.likely
        """Exact, once an attempt has been answered."""

    def reservation(self) -> Reservation:
        backend, size, limits = self._backend, self._size, self._history.limits
        make = partial(
            Reservation,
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
        if not self._is_capped:
            return make()
        per_minute = self._per_minute if limits.counts_cap else None
        return make(
            most_input=size.most,
            candidate_count=1 if self._may_stream and self._wants_stream else backend.candidate_count,
            ceiling=self._ceiling(),
            remark=self._remark(),
            longest_output=limits.stated_window or backend.longest_output,
            largest=min(per_minute // CAPS_PER_MINUTE, LARGEST_CAP) if per_minute else LARGEST_CAP,
        )

    def streams(self, *, has_listeners: bool) -> bool:
        """Decide whether the attempt that is about to be sent is streamed."""
        self._was_streamed = self._may_stream and (self._wants_stream or has_listeners)
        return self._was_streamed

    def adapts_to(self, fault: Fault, cap: int | None, *, is_last_resort: bool = False) -> bool:
        """Whether `fault` may have refused what Quoral added to the request, and the next attempt will differ."""
        may_be_stream = self._was_streamed and is_bad_request(fault) and not self._history.streams
        if cap is not None and not (may_be_stream and "stream" in str(fault).lower()):
            if not self._has_renamed_cap and (field := other_field(fault)):
                self._backend.rename_cap(field)
                self._has_renamed_cap = True
                return True
            fits = self._history.limits.has_accepted(self._size.most, cap)
            is_lowered = not self.traits.max_tokens and self._search.lowers(
                fault, cap, is_last_resort=is_last_resort, is_known_to_fit=fits
            )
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
            raise Fault("overflow", said, is_billed=True, usage=usage)

    def note_thinking(self, usage: Usage, progress: Progress, seconds: float) -> None:
        """Learn from an answer with more tokens than its stream had bytes, whatever the settings say of thinking."""
        if usage.output_tokens > progress.output_bytes + UNSHOWN_TOKENS and not self._backend.is_scripted:
            hidden = usage.output_tokens - progress.output_bytes // BYTES_PER_TOKEN
            self._answers.note_hidden(hidden)
            self._history.thinking.add(hidden, seconds)

    def accepts(self, turn: ModelTurn, usage: Usage, cap: int | None) -> bool:
        """Learn from an answer. It is not accepted if it would have gone on but for a cap that a budget set."""
        history = self._history
        self._answers.add(usage.output_tokens)
        if self._was_streamed or self._has_dropped_stream:
            history.note_streaming(is_accepted=self._was_streamed)
        if not self._is_capped or cap is None:
            return True
        self._search.note_answer()
        history.limits.note_accepted(0 if usage.is_estimated or self._size.is_unbounded else usage.input_tokens, cap)
        if not usage.is_estimated and not self._size.is_unbounded:
            self._input_tokens = usage.input_tokens
            if usage.input_tokens > 1.3 * self._size.likely:  # The estimate is higher still, and slow to work out.
                history.note_input(usage.input_tokens, self._size.estimate)
        if turn.stop != "length" or (not usage.is_estimated and usage.output_tokens < 0.9 * cap):
            return True  # If it was cut, that was at a limit of the server's own.
        history.limits.forget_guess()
        self._search, self._cut_at = CapSearch(history.limits), cap
        return cap >= (self.traits.max_tokens or self._ceiling() or math.inf)

    def note_cancelled(self, planned: Reservation, progress: Progress) -> None:
        """A step that always loses its race would otherwise cost the budget its large first cap every time."""
        self._answers.note_cancelled()
        if planned.is_charged_whole:
            self._answers.add(progress.output_bytes // BYTES_PER_TOKEN, is_lost=True)

    def tokens_for_rate(self, planned: Reservation) -> int:
        cap = planned.cap or USUAL_OUTPUT_TOKENS
        return self._size.likely + (cap if planned.counts_towards_rate else min(cap, USUAL_OUTPUT_TOKENS))

    def usage_if_lost(self, planned: Reservation) -> Usage:
        """After a crash nobody knows what the call cost, so the budget is charged all that it reserved."""
        most = planned.amount if self._is_capped else None
        return self._estimate(self._size.likely, self._whole_answer(planned), most)

    def unreported(self, planned: Reservation, progress: Progress, seconds: float, *, is_finished: bool) -> Usage:
        """What an attempt used, by what arrived of it."""
        output, most_output = progress.output_bytes // BYTES_PER_TOKEN + 1, progress.output_bytes + 1
        hidden, thinking = self._answers.most_hidden, self._history.thinking
        if hidden or self.traits.thinks or self.traits.tool_uses:  # Nor does a stream show all that tools are sent.
            output += thinking.likely(seconds) if hidden or self.traits.thinks else 0
            most_output += max(thinking.most(seconds), hidden)
        if not is_finished and (self._is_billed_whole or not progress.is_streamed):
            # The provider writes the whole answer although nobody listens.
            output, most_output = max(output, self._whole_answer(planned)), planned.output_tokens
        # A stream begins by reporting the input, before the provider's tools have added to it.
        reported = 0 if self.traits.tool_uses else progress.input_tokens
        most = None
        if self._is_capped:
            most_input = reported or min(self._estimated_input(), planned.input_tokens)
            most = planned.amount_for(most_input, min(most_output, planned.output_tokens))
        return self._estimate(progress.input_tokens or self._size.likely, self._within_limit(output, planned), most)

    def _within_limit(self, output_tokens: int, planned: Reservation) -> int:
        return min(output_tokens, planned.cap or self._backend.longest_output or output_tokens)

    def _whole_answer(self, planned: Reservation) -> int:
        return self._within_limit(self._answers.longest or USUAL_OUTPUT_TOKENS, planned)

    def _estimate(self, input_tokens: int, output_tokens: int, most: Amount | None) -> Usage:
        price = self._backend.price(input_tokens)
        usd = price.cost(input_tokens, output_tokens) if price else None
        return Usage(input_tokens, output_tokens, usd=usd, is_estimated=True, most=most)

    def _estimated_input(self) -> int:
        return min(math.ceil(self._size.estimate * self._history.input_factor), self._size.most)

    def _ceiling(self) -> int | None:
        return self._search.ceiling or self._history.limits.ceiling(self._input_tokens)

    def _remark(self) -> str:
        if self._cut_at:
            return f" Its answer was cut short at {self._cut_at:,} tokens."
        thinking = self.traits.thinking_budget
        return self._size.remark + (f" That includes its thinking budget of {thinking:,} tokens." if thinking else "")
