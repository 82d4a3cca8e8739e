"""How many input tokens a request takes: at most, by an estimate with a margin, and probably.

A token for each byte is reserved whenever that fits in the budget. Only when it does not is the estimate used, which
takes longer to work out, and counts less only for ordinary writing.
"""

from functools import cached_property

from quoral.models.exchange import NOTHING, Backend, Message, ModelTurn, Prompt, Request, ToolResult
from quoral.models.metering.pdf import most_pages
from quoral.models.metering.text_tokens import most_tokens

BYTES_PER_TOKEN = 4
FRAME_TOKENS = 16
"""The most that the markers around one message or tool call take."""
USUAL_FILE_TOKENS = 1_500
MAX_IMAGE_TOKENS = 50_000
PAGE_TEXT_TOKENS = 3_000
"""A page of a PDF is billed as its text and as an image. Anthropic gives 1,500 to 3,000 tokens for the text."""
PAGE_IMAGE_TOKENS = 5_000
LARGEST_WINDOW = 2_000_000
_DEAR_IMAGES = "gpt-4o-mini"
"""It counts an image as about 33 times the tokens that other models do."""
_SMALL_IMAGES = "claude"
"""It scales every image down to fewer than `PAGE_IMAGE_TOKENS`."""


def texts_of(message: Message) -> list[bytes]:
    """All that is sent of it, apart from its files."""
    if isinstance(message, Prompt):
        return [message.text.encode()]
    if isinstance(message, ToolResult):
        return [f"{message.content}{message.name}{message.id}".encode()]
    texts = [message.text.encode(), b"" if message.native == NOTHING else bytes(message.native)]
    return texts + [f"{call.arguments}{call.name}{call.id}".encode() for call in message.calls]


class Size:
    """The input of one request to one model."""

    def __init__(self, request: Request, backend: Backend) -> None:
        template = request.template
        self.traits = traits = backend.traits(request)
        self._model = backend.model_id
        self._texts = texts = [template.instructions.encode(), template.definitions]
        self._window = backend.context_window or LARGEST_WINDOW
        self._documents: list[bytes] = []
        self._messages = request.messages
        self._images = 0
        self._is_open_ended = request.is_open_ended or traits.is_open_ended
        self._history = history = request.history
        frames, files = 2 + history.length + history.calls, 0
        for message in request.messages[history.length :]:
            frames += 1
            frames += len(message.calls) if isinstance(message, ModelTurn) else 0
            texts += texts_of(message)
            for file in message.files:
                frames += 4
                if file.media_type.startswith("text/"):
                    texts.append(file.data)
                    continue
                files += 1
                if file.media_type.startswith("image/"):
                    self._images += 1
                elif file.media_type == "application/pdf":
                    self._documents.append(file.data)
                else:
                    self._is_open_ended = True
        self._bytes = history.text_bytes + sum(map(len, texts))
        self._framing = frames * FRAME_TOKENS + backend.added_tokens(template)
        self.likely = self._bytes // BYTES_PER_TOKEN + frames * 2 + files * USUAL_FILE_TOKENS
        self.is_premium = self._is_open_ended or template.form.is_file or traits.is_premium

    @property
    def is_unbounded(self) -> bool:
        """Whether only the context window bounds it."""
        return self._is_open_ended or self._pages is None

    @property
    def words(self) -> int:
        """In the user's messages and the tools' results, which are sent as they are.

        Text without spaces, such as Chinese or compact JSON, counts as a word for every eight bytes.
        """
        said = (each.text if isinstance(each, Prompt) else getattr(each, "content", "") for each in self._messages)
        return sum(max(1, len(word.encode(errors="replace")) // 8) for text in said for word in text.split())

    @property
    def remark(self) -> str:
        """For an error: what makes the input reserve so much."""
        if self.traits.tool_uses:
            return f" Each of {self.traits.tool_uses} uses of a built-in tool reserves the whole context window."
        if self.is_unbounded:
            return " A recording, link, search or file of unknown length reserves the whole context window."
        return " Each image and page reserves the most that it can cost." if self._images or self._pages else ""

    @cached_property
    def most(self) -> int:
        """A token for each byte, and the dearest image for each page."""
        return self._with_files(self._bytes + self._framing, MAX_IMAGE_TOKENS, MAX_IMAGE_TOKENS)

    @cached_property
    def estimate(self) -> int:
        image = PAGE_IMAGE_TOKENS if _SMALL_IMAGES in self._model else MAX_IMAGE_TOKENS
        page_image = MAX_IMAGE_TOKENS if _DEAR_IMAGES in self._model else PAGE_IMAGE_TOKENS
        earlier = (text for message in self._history.messages for text in texts_of(message))
        texts = [*self._texts[:2], *earlier, *self._texts[2:]]
        return self._with_files(most_tokens(b"".join(texts)) + self._framing, image, page_image)

    @cached_property
    def _pages(self) -> int | None:
        counts = [most_pages(document) for document in self._documents]
        return None if None in counts else sum(filter(None, counts))

    def _with_files(self, text: int, image: int, page_image: int) -> int:
        if self._is_open_ended or self._pages is None:
            return max(self._window, text) * (1 + self.traits.tool_uses)
        return text + min(self._images * image + self._pages * (PAGE_TEXT_TOKENS + page_image), self._window)
