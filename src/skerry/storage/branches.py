"""The conversations that an agent left behind by rewriting its history, with the text that they share kept once."""

from collections.abc import Iterable, Sequence
from typing import overload

from skerry.records import Message
from skerry.storage import json_values
from skerry.tokens.deltas import DeltaStore, DeltaWriter


class Branches(Sequence[list[Message]]):
    """A list of conversations, each of which is built when it is read. It equals a list of the same conversations.

    They are kept as the episode store keeps them: as JSON text, made of copies from earlier ones. Sharing whole
    messages would not do, since an agent may also rewrite its history inside one message.
    """

    def __init__(self, texts: DeltaStore[str]) -> None:
        self.texts = texts

    @classmethod
    def of(cls, conversations: Iterable[list[Message]]) -> Branches:
        """The same conversations in this form."""
        if isinstance(conversations, Branches):
            return conversations

        writer = BranchWriter()
        for messages in conversations:
            writer.add(messages)
        return writer.branches

    def __len__(self) -> int:
        return len(self.texts.sequences)

    @overload
    def __getitem__(self, index: int) -> list[Message]: ...

    @overload
    def __getitem__(self, index: slice) -> list[list[Message]]: ...

    def __getitem__(self, index: int | slice) -> list[Message] | list[list[Message]]:
        numbers = range(len(self))
        if isinstance(index, slice):
            return [self[number] for number in numbers[index]]

        messages: list[Message] = json_values.loads(self.texts.read(numbers[index]))
        return messages

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Branches | list):
            return NotImplemented
        return list(self) == list(other)

    def __repr__(self) -> str:
        return f"Branches({list(self)})"


class BranchWriter:
    """Adds conversations to `branches`. It holds an index for finding shared text, which they do not need."""

    def __init__(self) -> None:
        self._writer = DeltaWriter("")
        self.branches = Branches(self._writer.store)

    def add(self, messages: list[Message]) -> None:
        self._writer.add(json_values.dumps(messages).decode())
