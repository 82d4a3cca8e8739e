"""How many input tokens a request takes: at most, by a close estimate with a margin, and probably.

No tokenizer is loaded. A token is at least one byte, so the bytes of a text bound its tokens. That bound is about four
times too high for prose, so the close estimate counts words, digits and punctuation instead.
"""

from functools import cached_property
from string import ascii_lowercase, ascii_uppercase

from quoral.models.exchange import NOTHING, Backend, Prompt, Request, ToolResult
from quoral.models.metering.pdf import most_pages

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

_CLASSES = {
    b"a": ascii_lowercase.encode(),
    b"A": ascii_uppercase.encode(),
    b" ": b" ",
    b"-": range(0x80, 0xC0),
    b"2": range(0xC0, 0xE0),
    b"3": range(0xE0, 0xF0),
    b"4": range(0xF0, 0x100),
}
"""Bytes of UTF-8. A digit is the first byte of a character of that length, and `.` is any other ASCII."""
_TO_CLASS = b"".join(next((name for name, run in _CLASSES.items() if byte in run), b".") for byte in range(256))
_TWELFTHS = {
    **dict.fromkeys((b" a", b".a", b" A", b".A", b"aA", b" .", b"."), 12),  # The start of a word, a digit, a mark.
    b"a": 4,
    b"a" * 12: 48,  # A run this long is seldom a known word.
    b"A": 8,
    b"  ": 6,
    b"2": 10,
    b"3": 24,
    b"4": 48,
}
"""What each pattern of classes adds to the close estimate, in twelfths of a token."""


def estimate_tokens(text: bytes) -> int:
    """More tokens than common tokenizers make of this UTF-8: about twice as many for English prose."""
    classes = b" " + text.translate(_TO_CLASS)
    twelfths = sum(classes.count(pattern) * weight for pattern, weight in _TWELFTHS.items())
    return min(twelfths // 12 + 1, len(text))


class Size:
    """The input of one request to one model."""

    def __init__(self, request: Request, backend: Backend) -> None:
        brief = request.brief
        self._backend = backend
        self._texts = texts = [brief.instructions.encode(), brief.definitions]
        self._window = backend.context_window or LARGEST_WINDOW
        self._documents: list[bytes] = []
        self._images = 0
        self._is_open_ended = request.is_open_ended or backend.is_open_ended(brief.settings)
        frames, files = 2, 0
        for message in request.messages:
            frames += 1
            if isinstance(message, Prompt):
                texts.append(message.text.encode())
            elif isinstance(message, ToolResult):
                texts.append(f"{message.content}{message.name}{message.id}".encode())
            else:
                frames += len(message.calls)
                texts += (message.text.encode(), b"" if message.native == NOTHING else bytes(message.native))
                texts += (f"{call.arguments}{call.name}{call.id}".encode() for call in message.calls)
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
        self._bytes = sum(map(len, texts))
        self._framing = frames * FRAME_TOKENS + backend.added_tokens(brief)
        self.likely = self._bytes // BYTES_PER_TOKEN + frames * 2 + files * USUAL_FILE_TOKENS
        self.is_premium = self._is_open_ended or brief.form.is_file or backend.is_premium(brief.settings)

    @property
    def is_unbounded(self) -> bool:
        """Whether only the context window bounds it."""
        return self._is_open_ended or self._pages is None

    @cached_property
    def most(self) -> int:
        """A token for each byte, and the dearest image for each page."""
        return self._with_files(self._bytes + self._framing, MAX_IMAGE_TOKENS)

    @cached_property
    def close(self) -> int:
        """The close estimate, with its margin."""
        is_dear = _DEAR_IMAGES in self._backend.model_id
        return self._with_files(self._text, MAX_IMAGE_TOKENS if is_dear else PAGE_IMAGE_TOKENS)

    @property
    def cautious(self) -> int:
        """To charge when the provider never said: text by the close estimate, files at their usual size."""
        pages = len(self._documents) if self._pages is None else self._pages
        return max(self._text + self._images * USUAL_FILE_TOKENS + pages * PAGE_TEXT_TOKENS, self.likely)

    @cached_property
    def _text(self) -> int:
        return estimate_tokens(b"".join(self._texts)) + self._framing

    @cached_property
    def _pages(self) -> int | None:
        counts = [most_pages(document) for document in self._documents]
        return None if None in counts else sum(filter(None, counts))

    def _with_files(self, text: int, page_image: int) -> int:
        if self._is_open_ended or self._pages is None:
            return max(self._window, text)
        return text + min(self._images * MAX_IMAGE_TOKENS + self._pages * (PAGE_TEXT_TOKENS + page_image), self._window)
