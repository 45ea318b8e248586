"""Messages to text, and text to tokens and back, by the model's own chat template and tokenizer."""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from skerry.chat import images
from skerry.chat.messages import as_parts, image_digests
from skerry.chat.sizes import TOOL_CHARACTERS_PER_TOKEN, Capacity, with_cut_note
from skerry.chat.thinking import THINK
from skerry.errors import BadMessages, MediaUnresolved, UsageError, first_line, suggestion
from skerry.records import Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

Tools = Sequence[dict[str, Any]]  # their JSON schemas, in OpenAI's form
Variables = Mapping[str, object]  # for the template, on top of the run's own
NO_VARIABLES: Variables = {}

DIGEST_MARK = "\U000f5e77"  # a private-use character: in rendered text, it and a digest follow each image
# What Skerry itself gives a template, and the arguments that transformers would not pass on to one.
NOT_VARIABLES = {"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template", "tokenize"}

CHEAP_CHARACTERS = 2**17  # this much is tokenized without asking whether it can fit
CHUNK_CHARACTERS = 2**15  # a longer text is counted in chunks of this size
MOST_CHARACTERS_PER_TOKEN = 128  # on average over a context, so that one freak token does not let everything through
MOST_TOKENS_PER_CHARACTER = 4  # a character has at most four bytes
SURE_SHARE = 0.75  # of the tokens counted in chunks. A chunk's border splits a token, which the whole text has as one


class Renderer:
    """A model's chat template and tokenizer: `render` makes text of messages, and `encode` makes ids of that text.

    `template_file` takes the place of the tokenizer's template, and `variables` are passed to it. A model that sees
    images also has a `processor`, whose id for an image's tokens is `image_id`.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template_file: str | None = None,
        variables: dict[str, Any] | None = None,
        processor: ProcessorMixin | None = None,
        image_id: int = -1,
    ) -> None:
        self.tokenizer = tokenizer
        self._vocabulary_size = len(tokenizer)
        self.variables = variables or {}
        self._processor = processor
        self._image_placeholder = images.placeholder(processor) if processor else None

        # The episodes of a group ask for the same text and images one after another.
        self._cached_ids = functools.lru_cache(256)(self._tokenize)
        self._cached_count = functools.lru_cache(256)(self._count_tokens)
        self._cached_image_ids = functools.lru_cache(16)(functools.partial(images.expand, processor, image_id))

        added = tokenizer.added_tokens_decoder.values()
        self._added_tokens = _any_of({token.content for token in added})

        # Thinking tags stay in a reply even if they are special, since rewards find the final answer by them.
        special = {token.content for token in added if token.special}
        self._hidden_tokens = _any_of(special - {THINK.opening, THINK.closing})

        # A tokenizer never merges across these, so the pieces between them can be encoded one by one.
        borders = {token.content for token in added if token.special and not (token.lstrip or token.normalized)}
        if self._image_placeholder:
            borders.add(self._image_placeholder)
        self._borders = _any_of(borders)

        if template_file is not None:
            tokenizer.chat_template = _read_template(template_file)

    # Messages to text

    @property
    def has_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    @functools.cached_property
    def template_source(self) -> str:
        """The template's Jinja text. A tokenizer with several has them all here."""
        template = self.tokenizer.chat_template or ""
        return "\n".join(template.values()) if isinstance(template, dict) else template

    def reads(self, variable: str) -> bool:
        """Whether the template has a variable of this name that a user may set."""
        return variable in self._template_names

    def check_variables(self, variables: Variables) -> None:
        """Raise `BadMessages` for a variable that could change nothing."""
        for name, value in variables.items():
            if not self.reads(name):
                hint = suggestion(str(name), self._template_names)
                raise BadMessages(f"chat_template_kwargs: the chat template never reads {name!r:.80}.{hint}")
            if isinstance(value, str) and value.casefold() == "false":
                raise BadMessages(
                    f"chat_template_kwargs: {name} is the text {value!r}, which a template takes for true. "
                    "Write false without quotes."
                )

    def render(
        self,
        messages: list[Message],
        tools: Tools = (),
        is_open: bool = True,
        variables: Variables = NO_VARIABLES,
    ) -> str:
        """The chat as text. If `is_open`, it ends with the start of a new turn. With no template it is bare text."""
        digests = image_digests(messages)
        if digests and not (self._image_placeholder and self.has_template):
            raise MediaUnresolved("A message has an image, but the model was loaded for text. See the setting vision.")

        if not self.has_template:
            text = "".join(message["content"] for message in messages)
            return text if text.startswith(self._bos_text) else self._bos_text + text

        self.check_variables(variables)
        text = self.apply_template(messages, tools, is_open, variables)
        return self._with_digests(text, digests) if digests else text

    def apply_template(self, messages: list[Message], tools: Tools, is_open: bool, variables: Variables) -> str:
        """What the template itself writes, with no checks."""
        if self._processor:  # its template reads content only as parts
            messages = [message | {"content": as_parts(message["content"])} for message in messages]
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=list(tools) or None,
                tokenize=False,
                add_generation_prompt=is_open,
                **{**self.variables, **variables},
            )
        except (jinja2.TemplateError, TypeError, ValueError, RecursionError) as error:
            raise BadMessages(f"The chat template failed: {error}") from error

    def added_tokens_in(self, text: str) -> list[str]:
        """The added tokens that `text` holds, in order, apart from those that are white space."""
        return [token for token in self._added_tokens.findall(text) if token.strip()]

    # Text to ids

    def encode(
        self,
        text: str,
        after: int | None,
        contents: Mapping[str, bytes],
        known: MutableMapping[str, list[int]],
        limit: int | None = None,
    ) -> list[int]:
        """The ids of rendered `text`, when it follows the token `after`.

        `contents` has its images by digest. `known` remembers the ids of pieces, so that each is encoded once. A long
        text that has far more than `limit` tokens raises `HugePrompt` as soon as that is certain.
        """
        ids: list[int] = []
        for number, (start, piece) in enumerate(self._pieces(text)):
            if limit and len(text) - start > CHEAP_CHARACTERS:
                room = limit - len(ids)
                if room < 0 or (piece not in known and self.exceeds(piece, room)):
                    raise self.capacity(limit).refusal(len(text))

            if number == 0:  # it alone begins with no border, so it depends on what stands before it
                ids += self._encode_after(after, piece)
                continue
            if piece not in known:
                known[piece] = self._encode_piece(piece, contents)
            ids += known[piece]
        return ids

    def exceeds(self, text: str, tokens: int) -> bool:
        """Whether a long text is certain to have more than `tokens`. Little more than that many are tokenized."""
        if len(text) <= max(CHEAP_CHARACTERS, tokens // MOST_TOKENS_PER_CHARACTER):
            return False

        counted = 0
        for start in range(0, len(text), CHUNK_CHARACTERS):
            least_to_come = (len(text) - start) / self._longest_token
            if SURE_SHARE * counted + least_to_come > tokens:
                return True
            counted += self._cached_count(text[start : start + CHUNK_CHARACTERS])
        return SURE_SHARE * counted > tokens

    def capacity(self, tokens: int) -> Capacity:
        """The most text that a context of `tokens` could hold, with this vocabulary."""
        return Capacity(tokens, min(self._longest_token, MOST_CHARACTERS_PER_TOKEN))

    def shorten(self, text: str, tokens: int) -> str:
        """The text, or its first `tokens` tokens with a note. Only its start is encoded, so a huge one costs little."""
        start = text[: TOOL_CHARACTERS_PER_TOKEN * tokens]
        may_be_too_long = len(text) > tokens // MOST_TOKENS_PER_CHARACTER
        ids = self._tokenize(start) if may_be_too_long else []
        if len(ids) <= tokens and start == text:
            return text
        return with_cut_note(self.decode(ids[:tokens]), text)

    # Ids to text

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        """The text of `ids`, with `special` tokens or without. Images and an embedding's spare rows have none."""
        known = [token for token in ids if 0 <= token < self._vocabulary_size]
        return self.tokenizer.decode(known, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def without_special(self, text: str) -> str:
        """The text without special tokens, apart from the thinking tags."""
        removed = 1
        while removed:  # taking one out may join the halves of another
            text, removed = self._hidden_tokens.subn("", text)
        return text

    def token_start(self, text: str, at: int) -> int:
        """`at`, or the start of the added token that it lies within."""
        for match in self._added_tokens.finditer(text):
            if match.start() < at < match.end():
                return match.start()
        return at

    @functools.cached_property
    def _longest_token(self) -> int:
        """The characters of the longest token. A vocabulary spells a token with at least as many as it stands for."""
        return max(map(len, self.tokenizer.get_vocab()))

    @functools.cached_property
    def _bos_text(self) -> str:
        """BOS, if the tokenizer adds one to bare text. A template writes it by itself."""
        adds_bos = self.tokenizer.encode("a")[0] == self.tokenizer.bos_token_id
        return self.tokenizer.bos_token if adds_bos else ""

    @functools.cached_property
    def _template_names(self) -> set[str]:
        try:
            names = {value for _, kind, value in jinja2.Environment().lex(self.template_source) if kind == "name"}
        except jinja2.TemplateError as error:
            raise BadMessages(f"The chat template failed: {error}") from error
        return names - NOT_VARIABLES

    def _with_digests(self, text: str, digests: list[str]) -> str:
        """The text with each image's digest behind its placeholder, so that equal text means equal images."""
        placeholder = self._image_placeholder
        marked, *rests = text.split(placeholder)
        if len(rests) != len(digests):
            cause = "The chat template leaves one out" if len(rests) < len(digests) else "Its text has one too many"
            raise MediaUnresolved(f"The chat has {len(digests)} images, but {placeholder} {len(rests)} times. {cause}.")

        for digest, rest in zip(digests, rests, strict=True):
            marked += f"{placeholder}{DIGEST_MARK}{digest}{rest}"
        return marked

    def _pieces(self, text: str) -> Iterator[tuple[int, str]]:
        """The text cut before each border token: where each piece starts, and the piece. The first may be empty."""
        borders = (match.start() for match in self._borders.finditer(text))
        for start, stop in itertools.pairwise(itertools.chain([0], borders, [len(text)])):
            yield start, text[start:stop]

    def _encode_piece(self, piece: str, contents: Mapping[str, bytes]) -> list[int]:
        """The ids of a piece that begins with a special token or an image."""
        before_mark, _, after_mark = piece.partition(DIGEST_MARK)
        digest = after_mark[: images.DIGEST_LETTERS]
        if before_mark != self._image_placeholder or digest not in contents:
            return self._cached_ids(piece)

        try:
            ids = self._cached_image_ids(digest, contents[digest])
        except Exception as error:  # Pillow and processors raise many kinds
            raise MediaUnresolved(f"An image cannot be decoded: {first_line(error)}") from None
        return ids + self._encode_after(ids[-1], after_mark[images.DIGEST_LETTERS :])

    def _encode_after(self, before: int | None, text: str) -> list[int]:
        """The ids of text that follows the token `before`.

        Some tokenizers treat the start of a text differently, so it is encoded behind a lead, which is then removed.
        """
        if not text:
            return []
        if before is None:
            return self._cached_ids(text)

        for lead in (self.decode([before], special=True), "\n"):
            lead_ids = self._cached_ids(lead)
            ids = self._cached_ids(lead + text)
            if lead_ids and ids[: len(lead_ids)] == lead_ids:  # the lead did not merge with the text
                return ids[len(lead_ids) :]
        return self._cached_ids(text)

    def _tokenize(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _count_tokens(self, text: str) -> int:
        return len(self._tokenize(text))


def _read_template(file: str) -> str:
    try:
        return Path(file).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"chat_template: cannot read it: {error}.") from None


def _any_of(tokens: set[str]) -> re.Pattern[str]:
    """A pattern for any of the tokens, which prefers the longest. With no tokens it matches nothing."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
