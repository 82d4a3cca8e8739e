"""How many tokens a request can use, and how many it probably did when the provider never said.

No tokenizer is loaded. A token is at least one byte, so a request's bytes bound its tokens.
"""

from quoral.core.money import Usage
from quoral.models.exchange import NOTHING, Backend, Progress, Prompt, Request, ToolResult

BYTES_PER_TOKEN = 4
FRAME_TOKENS = 16
"""The most that the markers around one message or tool call take."""
USUAL_FILE_TOKENS = 1_500
MAX_IMAGE_TOKENS = 50_000
LARGEST_WINDOW = 2_000_000
USUAL_OUTPUT_TOKENS = 256
THINKING_TOKENS_PER_SECOND = 200


class Size:
    """The input of one request to one model."""

    def __init__(self, request: Request, backend: Backend) -> None:
        self._backend = backend
        text, frames, files = request.brief.size, 2, 0
        is_unbounded = request.is_open_ended
        for message in request.messages:
            frames += 1
            if isinstance(message, Prompt):
                text += len(message.text.encode())
            elif isinstance(message, ToolResult):
                text += len(message.content.encode()) + len(message.name) + len(message.id)
            else:
                frames += len(message.calls)
                text += len(message.text.encode()) + (0 if message.native == NOTHING else len(message.native))
                text += sum(len(call.arguments.encode()) + len(call.name) + len(call.id) for call in message.calls)
            for file in message.files:
                frames += 4
                if file.media_type.startswith("text/"):
                    text += len(file.data)
                else:
                    files += 1
                    # Pages and minutes are billed, and compression hides how many there are.
                    is_unbounded = is_unbounded or not file.media_type.startswith("image/")
        self.is_unbounded = is_unbounded
        window = backend.context_window or LARGEST_WINDOW
        most_text = text + frames * FRAME_TOKENS + backend.added_tokens(request.brief)
        self.most = max(window, most_text) if is_unbounded else most_text + min(files * MAX_IMAGE_TOKENS, window)
        self.likely = min(text // BYTES_PER_TOKEN + frames * 2 + files * USUAL_FILE_TOKENS, self.most)
        self._cautious = min(most_text + files * USUAL_FILE_TOKENS, self.most)
        settings = request.brief.settings
        self.thinks = backend.thinks(settings)
        self.is_premium = is_unbounded or request.brief.form.is_file or backend.is_premium(settings)

    def expected(self, cap: int | None) -> Usage:
        """What the request will probably use."""
        return self._estimate(self.likely, min(cap or USUAL_OUTPUT_TOKENS, USUAL_OUTPUT_TOKENS))

    def unreported(self, progress: Progress, seconds: float, cap: int | None, *, is_budgeted: bool) -> Usage:
        """What an attempt used, by what arrived of it. Under a budget it errs on the high side."""
        output = progress.output_bytes // (1 if is_budgeted else BYTES_PER_TOKEN) + 1
        if self.thinks:
            output += int(seconds * THINKING_TOKENS_PER_SECOND)
        if not progress.is_streamed and not progress.output_bytes:
            # The provider may not notice that nobody listens, and write the whole answer.
            output = cap if is_budgeted and cap else max(output, USUAL_OUTPUT_TOKENS)
        guess = self._cautious if is_budgeted else self.likely
        return self._estimate(progress.input_tokens or guess, min(output, cap or output))

    def _estimate(self, input_tokens: int, output_tokens: int) -> Usage:
        price = self._backend.price(input_tokens)
        usd = price.cost(input_tokens, output_tokens) if price else None
        return Usage(input_tokens, output_tokens, usd=usd, is_estimated=True)
