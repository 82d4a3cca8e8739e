"""The text of the calls in flight. Each reader keeps its own place in it, so a late or slow one misses nothing."""

from collections.abc import Collection, Iterator

from msgspec.structs import replace

from quoral.journal.events import Token


class CallText:
    """What one call has streamed so far."""

    __slots__ = ("call", "execution_id", "root_id", "tokens")

    def __init__(self, execution_id: str, root_id: str, call: str) -> None:
        self.execution_id = execution_id
        self.root_id = root_id
        self.call = call
        self.tokens: list[Token] = []


class TextReader:
    """One reader's place in a `CallText`. What was there before the reader comes as one token."""

    __slots__ = ("_backlog", "_index", "offset", "text")

    def __init__(self, text: CallText) -> None:
        self.text = text
        self.offset = 0
        self._index = 0
        self._backlog = len(text.tokens)

    def read(self) -> list[Token]:
        """The unread tokens, each with its offset."""
        tokens = self.text.tokens
        unread = tokens[self._index :]
        if self._index == 0 and self._backlog > 1:
            unread[: self._backlog] = [joined(tokens[: self._backlog])]
        self._index = len(tokens)
        for place, token in enumerate(unread):
            unread[place] = replace(token, offset=self.offset)
            self.offset += len(token.text)
        return unread


def joined(tokens: list[Token]) -> Token:
    return replace(tokens[0], text="".join(token.text for token in tokens))


class LiveTexts:
    """The texts of this process's calls, each from its first token until its end is committed."""

    def __init__(self, running: Collection[str] = ()) -> None:
        self.running = running
        """The ids of the executions that this process runs."""
        self._texts: dict[str, dict[str, CallText]] = {}

    def __bool__(self) -> bool:
        return bool(self._texts)

    def text_of(self, execution_id: str, root_id: str, call: str) -> CallText:
        calls = self._texts.get(execution_id)
        if calls is None:
            if len(self._texts) > 2 * len(self.running):  # An execution whose lease was lost never ends its calls.
                self._texts = {key: own for key, own in self._texts.items() if key in self.running}
            calls = self._texts[execution_id] = {}
        text = calls.get(call)
        if text is None:
            text = calls[call] = CallText(execution_id, root_id, call)
        return text

    def end(self, execution_id: str, call: str) -> None:
        calls = self._texts.get(execution_id)
        if calls is not None and calls.pop(call, None) is not None and not calls:
            del self._texts[execution_id]

    def below(self, root_id: str) -> Iterator[CallText]:
        return (text for calls in self._texts.values() for text in calls.values() if text.root_id == root_id)
