"""Messages to text, and text to tokens and back, by the model's own chat template and tokenizer."""

import functools
import itertools
import re
from collections.abc import Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jinja2

from skerry.chat import images
from skerry.chat.messages import THINK_END, THINK_START, as_parts, digests_in
from skerry.chat.sizes import TOOL_CHARACTERS_PER_TOKEN, Capacity, with_cut_note
from skerry.errors import BadMessages, MediaUnresolved, UsageError, first_line
from skerry.records import Message

Tools = Sequence[dict[str, Any]]
DIGEST_MARK = "\U000f5e77"  # a private-use character: in rendered text, it and a digest follow each image
PROBE = "probe_0f3a"
CHEAP_CHARACTERS = 2**17  # this much is tokenized without asking whether it can fit
CHUNK_CHARACTERS = 2**15
MOST_CHARACTERS_PER_TOKEN = 128  # on average over a context, so that one freak token does not let everything through
SURE_SHARE = 0.75  # of the tokens counted in chunks. A chunk's border splits a token, which the whole text has as one


class Renderer:
    """`processor` and `image_id` are those of a model that sees images."""

    def __init__(
        self,
        tokenizer: Any,
        template_file: str | None = None,
        variables: dict[str, Any] | None = None,
        processor: Any = None,
        image_id: int = -1,
    ) -> None:
        self.tokenizer, self._variables, self._known_ids = tokenizer, variables or {}, len(tokenizer)
        self._processor = processor
        self._image = images.placeholder(processor) if processor else None
        # Siblings ask for the same text and images one after another.
        self._encode = functools.lru_cache(256)(
            functools.partial(tokenizer.encode, add_special_tokens=False, verbose=False)
        )
        self._count = functools.lru_cache(256)(lambda chunk: len(self._encode.__wrapped__(chunk)))
        self._expand = functools.lru_cache(16)(functools.partial(images.expand, processor, image_id))
        added = tokenizer.added_tokens_decoder.values()
        # A tokenizer never merges across these, so the pieces between them can be encoded one by one.
        borders = {token.content for token in added if token.special and not (token.lstrip or token.normalized)}
        self._borders = re.compile(_any_of(borders | ({self._image} if self._image else set())))
        # Thinking tags stay in a reply even if they are special, since rewards find the final answer by them.
        hidden = {token.content for token in added if token.special} - {THINK_START, THINK_END}
        self._special = re.compile(_any_of(hidden))
        self._added = re.compile(_any_of({token.content for token in added}))
        if template_file is not None:
            try:
                tokenizer.chat_template = Path(template_file).read_text(encoding="utf-8-sig")
            except (OSError, UnicodeDecodeError) as error:
                raise UsageError(f"chat_template: cannot read it: {error}.") from None

    @property
    def has_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    def render(self, messages: list[Message], tools: Tools = (), end: Literal["open", "closed"] | None = None) -> str:
        """The context for the model's next turn. A model with no template continues the bare text.

        Its `end` is a new turn that is "open", or the last message "closed". By default, a last message of the
        assistant's is the start of its reply.
        """
        digests = digests_in(messages)
        if digests and not (self._image and self.has_template):
            raise MediaUnresolved("A message has an image, but the model was loaded for text. See the setting vision.")
        if tools and not self.shows_tools:
            raise BadMessages("The model's chat template ignores tools. Set chat_template to one that shows them.")
        if not self.has_template:
            text = "".join(message["content"] for message in messages)
            return text if text.startswith(self._opening) else self._opening + text
        goes_on = end is None and messages[-1]["role"] == "assistant"
        text = self._apply(
            messages, tools, **{"continue_final_message" if goes_on else "add_generation_prompt": end != "closed"}
        )
        if not digests:
            return text
        first, *others = text.split(self._image)
        if len(others) != len(digests):
            raise MediaUnresolved(f"The chat has {len(digests)} images, but {self._image} {len(others)} times.")
        return first + "".join(
            f"{self._image}{DIGEST_MARK}{d}{after}" for d, after in zip(digests, others, strict=True)
        )

    def encode(
        self,
        text: str,
        after: int | None,
        contents: Mapping[str, bytes],
        known: MutableMapping[str, list[int]],
        limit: int | None = None,
    ) -> list[int]:
        """The ids of `text` when it follows the token `after`. `known` remembers pieces, so each is encoded once.

        A long text that has far more than `limit` tokens raises `HugePrompt` as soon as that is certain.
        """
        cuts = itertools.chain([0], (match.start() for match in self._borders.finditer(text)), [len(text)])
        ids: list[int] = []
        for index, (start, stop) in enumerate(itertools.pairwise(cuts)):
            piece = text[start:stop]
            if limit and len(text) - start > CHEAP_CHARACTERS:
                is_over = len(ids) > limit or (piece not in known and self.exceeds(piece, limit - len(ids)))
                if is_over:
                    raise self.capacity(limit).refusal(len(text))
            if index == 0:
                ids += self._encode_after(after, piece)
                continue
            if piece not in known:
                known[piece] = self._encode_piece(piece, contents)
            ids += known[piece]
        return ids

    def exceeds(self, text: str, tokens: int) -> bool:
        """Whether a long text is certain to have more than `tokens`. Little more than that many are tokenized."""
        if len(text) <= max(CHEAP_CHARACTERS, tokens // 4):  # a character has at most four bytes, and so four tokens
            return False
        counted = 0
        for start in range(0, len(text), CHUNK_CHARACTERS):
            if SURE_SHARE * counted + (len(text) - start) / self._longest_token > tokens:
                return True
            counted += self._count(text[start : start + CHUNK_CHARACTERS])
        return SURE_SHARE * counted > tokens

    def capacity(self, tokens: int) -> Capacity:
        return Capacity(tokens, min(self._longest_token, MOST_CHARACTERS_PER_TOKEN))

    def decode(self, ids: list[int], special: bool = False) -> str:
        """An embedding may have spare rows, whose ids have no text."""
        known = [token for token in ids if 0 <= token < self._known_ids]
        return self.tokenizer.decode(known, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def without_special(self, text: str) -> str:
        while (cleaned := self._special.sub("", text)) != text:
            text = cleaned
        return text

    def token_start(self, text: str, at: int) -> int:
        """`at`, or the start of the added token that it lies within."""
        return next((match.start() for match in self._added.finditer(text) if match.start() < at < match.end()), at)

    def shorten(self, text: str, tokens: int) -> str:
        """The start of a long text. Only that much is encoded, so a huge one costs no more."""
        start = text[: TOOL_CHARACTERS_PER_TOKEN * tokens]
        ids = self.tokenizer.encode(start, add_special_tokens=False, verbose=False) if len(text) > tokens // 4 else []
        if len(ids) <= tokens and start == text:
            return text
        return with_cut_note(self.decode(ids[:tokens]), text)

    def probe(self, reply: Message, tools: Tools = ()) -> str:
        """How the template writes an assistant's message, from where it differs from the prompt to the end."""
        question = [{"role": "user", "content": "?"}]
        prompt, whole = self._apply(question, tools, add_generation_prompt=True), self._apply([*question, reply], tools)
        return whole[next((at for at, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), len(prompt)) :]

    @functools.cached_property
    def shows_tools(self) -> bool:
        tool = {"name": PROBE, "description": "", "parameters": {"type": "object", "properties": {}, "required": []}}
        question = [{"role": "user", "content": "?"}]
        return self.has_template and PROBE in self._apply(question, [{"type": "function", "function": tool}])

    @functools.cached_property
    def closing_token(self) -> str | None:
        """The token with which the template ends an assistant's message."""
        try:
            written = self.probe({"role": "assistant", "content": PROBE}) if self.has_template else ""
        except BadMessages:
            return None
        return match[0] if (match := self._added.search(written.partition(PROBE)[2])) else None

    @functools.cached_property
    def _longest_token(self) -> int:
        """In characters. A vocabulary spells a token with at least as many as it stands for."""
        return max(map(len, self.tokenizer.get_vocab()))

    @functools.cached_property
    def _opening(self) -> str:
        """BOS, if the tokenizer adds one to bare text. A template writes it by itself."""
        adds_bos = self.tokenizer.encode("a")[0] == self.tokenizer.bos_token_id
        return self.tokenizer.bos_token if adds_bos else ""

    def _apply(self, messages: list[Message], tools: Tools, **ending: bool) -> str:
        if self._processor:  # its template reads content only as parts
            messages = [message | {"content": as_parts(message["content"])} for message in messages]
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=list(tools) or None, tokenize=False, **ending, **self._variables
            )
        except (jinja2.TemplateError, TypeError, ValueError, RecursionError) as error:
            raise BadMessages(f"The chat template failed: {error}") from error

    def _encode_after(self, before: int | None, text: str) -> list[int]:
        """Behind a token that is then removed, since some tokenizers treat the start of a text differently."""
        for lead in () if before is None or not text else (self.decode([before], special=True), "\n"):
            head, ids = self._encode(lead), self._encode(lead + text)
            if head and ids[: len(head)] == head:
                return ids[len(head) :]
        return self._encode(text) if text else []

    def _encode_piece(self, piece: str, contents: Mapping[str, bytes]) -> list[int]:
        start, _, rest = piece.partition(DIGEST_MARK)
        digest, rest = rest[: images.DIGEST_LETTERS], rest[images.DIGEST_LETTERS :]
        if start != self._image or digest not in contents:
            return self._encode(piece)
        try:
            ids = self._expand(digest, contents[digest])
        except Exception as error:
            raise MediaUnresolved(f"An image cannot be decoded: {first_line(error)}") from None
        return ids + self._encode_after(ids[-1], rest)


def _any_of(tokens: set[str]) -> str:
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"
