"""The one rule for a reply's final answer: what follows the thinking, and there the last answer in any usual form."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

from skerry.answers.thinking import after_thinking

WINDOW = 2**16  # characters at the end of a reply in which its answer is looked for
MAX_MARKERS = 50  # of a reply that repeats itself, only the last are read
MAX_LINE = 2000  # characters of a line that states an answer

MARKER = re.compile(
    r"""(?P<box> \\(?:boxed|fbox)\s{0,3}(?:\{|(?<=\s)) )
    | (?P<tag> <answer> | <\|begin_of_box\|> )
    | (?P<hashes> (?<!\#)\#\#\#\#(?!\#) )
    | (?P<label> \banswer[*_}"\ ]{0,4}(?::|=|-(?=\ )|(?=\r?\n)) | 答案[\uff1a:是为]{1,2} )
    | (?P<phrase> (?<!\bif\ the\ )(?<!\bwhether\ the\ )\banswer(?:\ to\ [^.\n]{1,60}?)?[*_]{0,2}
        \ (?:is|(?:would|should|must|will)\ be)\b(?:,?\ (?:therefore|thus|then|indeed|simply|just)\b,?)?[*_}\ ]{0,3}?:?
        | \banswers\ are\b:? )""",
    re.IGNORECASE | re.VERBOSE,
)
TAG_END = re.compile(r"</answer>|<\|end_of_box\|>|<answer>", re.IGNORECASE)
BRACE = re.compile(r"\\.|[{}]")
BETWEEN_BOXES = re.compile(r"(?:[\s$*,;{}]|\\[()\[\], ]|\\q?quad|\\text|\b(?:and|or|maybe)\b|\w ?=){1,40}")
JOINS_BOXES = re.compile(r"(?<!\\)[,;]|\b(?:and|or)\b")
DISPLAY = re.compile(
    r"\$\$(?:(?!\$\$).){1,2000}\$\$|\\\[(?:(?!\\[\[\]]).){1,2000}\\\]|\\begin(?:(?!\\begin|\\end).){1,2000}\\end",
    re.DOTALL,
)
SENTENCE_END = re.compile(
    r"(?<=[.!?])(?<!\\!)(?<![ .$][A-Za-z]\.)(?<!Mr\.|Ms\.|Dr\.|St\.|Rs\.|ox\.)[*_]{0,2} +(?=[*_(]{0,2}[A-Z\d])|\n"
)
COURTESY = re.compile(r"\W{0,4}(?:(?:I )?hope|(?:please )?let me know|feel free|thank|would you like)\D*$", re.I)

# Text that looks like a marker, and is none
LABEL_STARTS = re.compile(r"(?:^|[\n#*])\W{0,4}(?:(?:the )?final )?$", re.IGNORECASE)
ANSWER_IS_CHECKED = re.compile(r"\b(?:check|verify|confirm)\w* (?:the|this|our|my) $", re.IGNORECASE)
SUPPOSITION = re.compile(r"\b(?:if|had|were|otherwise)\b[^.\n]*$", re.IGNORECASE)
AFTERWORD = re.compile(r"^\W{0,6}(?:explanation|reasoning|check|verification|note|question)\b", re.I | re.MULTILINE)
HEADING = re.compile(r"[\s*_]*(?:[A-Za-z]{2}|\d+[.):][\s*_]+\w|[^\x00-\x7f]+ +\w)")
REMARK = re.compile(
    r"\W*(?:correct|right|consistent|verified|confirmed|reasonable|valid|unique|exact|final|given|rounded|expressed"
    r"|needed|required|supposed|already|also|in|as|an? (?:integer|number|whole|positive)|the same|the only"
    r"|boxed|shown|above)\b",
    re.IGNORECASE,
)

# Closing sentences that replace a marked answer before them
PROSE = re.compile(r"\W{0,4}[A-Za-z]\S*(?: \S+){4}")
CORRECTION = re.compile(r"\W{0,4}(?:actually|wait|no[,:]|sorry|oops|correction|i mean|or|maybe|perhaps)(?!\w)", re.I)
CONCLUSION = re.compile(
    r"""\W{0,4}(?:so|thus|therefore|hence|finally|in\ total|s?he|they|it(?=\ is|'s)|the\ (?:final|correct|result|total)
        |that(?=\ leaves|\ makes|\ gives))\b
    .{0,120}?(?:\b(?:is|are|be|was|were|has|have|equals|gets?|makes?|gives?|needs?|leaves(?:\ us\ with)?)|'s|=)
    :?\ [-*$(\[{\ ]{0,6}[\d\\]""",
    re.IGNORECASE | re.VERBOSE,
)


@dataclass(frozen=True)
class Answer:
    """A reply's final answer, as it was written."""

    text: str
    is_marked: bool = True  # else `text` is the closing sentence, and the answer is somewhere in it
    is_bare: bool = False  # all of `text` is the answer, as in a box, and none of it a remark
    paragraph: str = ""  # `text` and what directly follows, for answers that have several sentences or lines


@dataclass(frozen=True)
class _Marked:
    """An answer that a marker points to, and its place."""

    kind: str
    answer: Answer
    start: int
    end: int


def final_answer(reply: str) -> Answer | None:
    """None if the thinking never ends, or nothing follows it."""
    text = _without_courtesies((after_thinking(reply) or "")[-WINDOW:])
    last = None
    for marked in _marked_answers(text):
        last = _later(last, marked, text)
    rest = text[last.end if last else 0 :]
    closing = _closing_sentence(rest)
    if last and not (closing and _overrules(closing, last, has_afterword=bool(AFTERWORD.search(rest)))):
        return last.answer if last.answer.text else None
    return Answer(closing, is_marked=False) if closing else None


def open_marker(prefill: str) -> str:
    """The end of a prefilled reply, if that is a marker whose answer is still to come, such as "<answer>"."""
    ending = prefill[-MAX_LINE:]
    markers = list(MARKER.finditer(ending))
    if not markers or re.search(r"\w", ending[markers[-1].end() :]):
        return ""
    return ending[markers[-1].start() :]


def _marked_answers(text: str) -> Iterator[_Marked]:
    """In order. Markers inside a box or a tag are part of its answer."""
    closing_braces = _closing_braces(text)
    first_read = min(deque((marker.start() for marker in MARKER.finditer(text)), MAX_MARKERS), default=0)
    position = 0
    while marker := MARKER.search(text, position):
        kind = str(marker.lastgroup)
        start, position = marker.span()
        if kind == "box" and marker[0].endswith("{"):
            end = closing_braces.get(position - 1)
            if end is None:  # it was cut off, and still replaces the answers before it
                yield _Marked(kind, Answer(""), start, position)
            elif content := text[position:end].strip():
                yield _Marked(kind, Answer(content, is_bare=True), start, end + 1)
                position = end + 1
        elif kind == "tag":
            closer = TAG_END.search(text, position)
            end = closer.start() if closer else len(text)  # a stop string may have taken the closing tag
            if content := text[position:end].strip():
                yield _Marked(kind, Answer(content), start, end)
            position = end
        elif start < first_read or not _is_meant_as_marker(marker, text):
            continue
        elif marked := _rest_of_sentence(kind, text, start, position):
            yield marked


def _closing_braces(text: str) -> dict[int, int]:
    """The place of each brace that closes, by the place of the one that it closes."""
    pairs, opened = {}, []
    for brace in BRACE.finditer(text):
        if brace[0] == "{":
            opened.append(brace.start())
        elif brace[0] == "}" and opened:
            pairs[opened.pop()] = brace.start()
    return pairs


def _is_meant_as_marker(marker: re.Match[str], text: str) -> bool:
    before = text[max(0, marker.start() - 30) : marker.start()]
    if marker["hashes"]:  # a Markdown heading starts the same way, but is never the last line
        return not (HEADING.match(text[marker.end() : marker.end() + 40]) and text.find("\n", marker.end()) >= 0)
    if marker["label"] and marker[0].rstrip("*_} ").isalpha() and marker[0].isascii():
        return bool(LABEL_STARTS.search(before))  # with no colon, it must be a heading
    return not (marker["label"] and ANSWER_IS_CHECKED.search(before))


def _rest_of_sentence(kind: str, text: str, start: int, position: int) -> _Marked | None:
    """What follows a marker on its line, or else on the next line that has text."""
    following = text[position : position + MAX_LINE]
    stated = re.sub(r"\A(?:[*_]{1,2}:?(?=\s)| ?\})?\s*(?:```\w*\n)?", "", following)
    skipped = len(following) - len(stated)
    stated = _with_displays_on_one_line(stated)
    end = SENTENCE_END.search(stated)
    sentence = stated[: end.start()] if end else stated
    if not sentence.strip():
        return None
    answer = Answer(sentence.strip(), paragraph=stated.partition("\n\n")[0].strip())
    return _Marked(kind, answer, start, position + skipped + len(sentence))


def _later(earlier: _Marked | None, marked: _Marked, text: str) -> _Marked | None:
    """Which answer stands once `marked` has been read."""
    if marked.kind == "phrase" and REMARK.match(marked.answer.text) and (earlier or marked.end < len(text)):
        return earlier  # as in "This answer is correct."
    is_conditional = marked.kind == "phrase" and "would" in text[marked.start : marked.end]
    if earlier and is_conditional and SUPPOSITION.search(text[max(0, marked.start - 200) : marked.start]):
        return earlier  # as in "If they cost 3, the answer would be 27."
    if earlier and earlier.kind == marked.kind == "box" and len(earlier.answer.text) < MAX_LINE:
        gap = text[earlier.end : marked.start]
        if BETWEEN_BOXES.fullmatch(gap) and JOINS_BOXES.search(gap):  # one answer in parts, or a hedge
            return replace(marked, answer=Answer(f"{earlier.answer.text}, {marked.answer.text}", is_bare=True))
    return marked


def _overrules(closing: str, marked: _Marked, has_afterword: bool) -> bool:
    """Whether a closing sentence gives another answer than the marked one before it, and is no mere remark."""
    earlier = marked.answer.text.strip("*$. ")
    if re.search(rf"(?<!not )(?<![\w./{{^-]){re.escape(earlier[:MAX_LINE])}(?![\w/^\\]|[.,]\d)", closing) and earlier:
        return False
    has_value = bool(re.search(r"[\d\\]", closing))
    if CORRECTION.match(closing):
        return has_value or bool(re.search(r"(?: is|'s) \S+$", closing))
    if has_afterword:
        return False
    if marked.kind in ("label", "phrase") and PROSE.match(earlier):
        return has_value  # the label only opened the working
    return bool(CONCLUSION.match(closing)) and bool(re.search(r"[\d\\]|^$", earlier))


def _closing_sentence(text: str) -> str:
    sentences = SENTENCE_END.split(_with_displays_on_one_line(text[-2 * MAX_LINE :]))
    worded = (sentence.strip() for sentence in reversed(sentences) if re.search(r"[^\W_]|[∞∅]", sentence))
    return next((sentence for sentence in worded if not TAG_END.fullmatch(sentence)), "")


def _with_displays_on_one_line(text: str) -> str:
    return DISPLAY.sub(lambda display: display[0].replace("\n", " "), text)


def _without_courtesies(text: str) -> str:
    """Drops closing sentences such as "I hope this helps!"."""
    text = text.rstrip()
    for end in reversed(list(SENTENCE_END.finditer(text, max(0, len(text) - MAX_LINE)))):
        if end.end() < len(text) and not COURTESY.match(text[end.end() :]):
            break
        text = text[: end.start()].rstrip()
    return text
