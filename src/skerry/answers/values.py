"""Picks the mathematical value out of the words around it."""

import re
from dataclasses import dataclass

from skerry.answers import latex
from skerry.answers.final import Answer
from skerry.answers.units import SCALES, UNIT

# Letters that are a product, though they could be a word.
PRODUCT = r"(?:a?b?c?d?|x?y?z?|m?n|pq)"
WORDS = re.compile(
    rf"""(?<![^\s(/])(?!{PRODUCT}(?![A-Za-z'])(?!\ [a-z]{{3}}))
    (?: (?=[A-Za-z]*[AEIOUYaeiouy])[A-Za-z]{{3,}} | (?i:is|it|in|of|or|to|at|on|by|be|we|he|so|as|an|if|no|my|up|do)
      | [AaI](?=\ [a-z]{{2}}|') | [A-Z](?=-[a-z]{{3}}) | (?<=\d\ )[A-Z]{{2,}}s )
    (?:['-][A-Za-z]+)*(?:\^\{{?[23]\}}?)?(?=$|[\s.,;:!?)/])
    | (?:(?![\u0370-\u03ff])[^\W\d\x00-\x7f])+  # other scripts than Latin and Greek, which may have no spaces""",
    re.VERBOSE,
)
LEADING_UNIT = re.compile(rf" ?{UNIT}", re.IGNORECASE)
LEADING_SCALE = re.compile(rf" ({'|'.join(SCALES)})\b")
CHANGES_THE_VALUE = re.compile(
    r" (?:or (?:more|less|fewer|greater|higher|lower)|squared|cubed|factorial|(?:ten|hundred|thousand)ths)\b"
)
DENIED = re.compile(r"(?:\bnot|n't|\bnever|\bthan|\bexcept)(?: (?:be|equal|to|exactly))* ?$", re.IGNORECASE)
JOINS = re.compile(r"(?:\W*\b[a-z]+\b){0,2}?\W*\b(?:and|(?:or|maybe|perhaps|possibly)(?:\W+[a-z]+){0,4})\W*", re.I)
PLAIN_JOIN = re.compile(r"\W*(?:(?:and|or|equivalently)\W*)*")
BOUND = re.compile(r"at (?:least|most) $", re.IGNORECASE)
CALCULATION_IN_BRACKETS = re.compile(r"(?<=\d) \([\d. ]+(?:(?:[-+*/]|\\times|\\cdot)[\d. ]+)+\)$")
OPERATES = re.compile(r" ?(?:times|plus|over|to|through|divided by|point|root) ?")
DURATION = re.compile(r"\b(?:in|after|over|for|every) $", re.IGNORECASE)
KNOWN = re.compile(r"\b(?:the|all|these|those) $", re.IGNORECASE)
BOLD = re.compile(r"(?<![\w)])\*\*([^*]+)\*\*")
SMALL_NUMBERS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty"
)
NUMBER_WORDS = {word: str(number) for number, word in enumerate(SMALL_NUMBERS.split())}


@dataclass(frozen=True)
class _Mention:
    """A value in a sentence, with the words between it and the value before."""

    lead: str
    value: str
    has_unit: bool


def stated_value(answer: Answer) -> str | None:
    """The answer's value in normalised LaTeX. Values joined by "and" or "or" come as one list."""
    text = latex.normalise(answer.text)
    mentions = _mentions(text if answer.is_bare else CALCULATION_IN_BRACKETS.sub("", text))
    if not mentions:
        last_word = re.fullmatch(r"(?:.* (?:is|are) )?(\w+)", text)
        return NUMBER_WORDS.get(last_word[1].lower(), last_word[1]) if last_word else None
    lists = [group for group in _lists(mentions) if not DENIED.search(group[0].lead)]
    if not lists:
        return None
    is_calculation = any(re.match(r"[=+*/]|- |\\times", mention.value) for mention in mentions[1:])
    if answer.is_bare and not is_calculation:
        if DENIED.search(mentions[0].lead) or BOUND.search(mentions[0].lead):
            return None
        chosen = mentions
    elif answer.is_marked and not re.search(r"\w", lists[0][0].lead) and not is_calculation:
        chosen = lists[0]
    else:
        chosen = _emphasised(lists, answer.text) or _last(lists)
    values = ", ".join(mention.value for mention in chosen)
    # With other words between them, as in "3 red and 4 blue", their order matters.
    return values if all(PLAIN_JOIN.fullmatch(mention.lead) for mention in chosen[1:]) else f"({values})"


def _mentions(text: str) -> list[_Mention]:
    """The stretches of mathematics between the words."""
    masked = WORDS.sub(lambda word: "\0" * len(word[0]), text)
    mentions: list[_Mention] = []
    position = 0
    for stretch in re.finditer(r"[^\0]+", masked):
        start = max(position, stretch.start())
        value = _trimmed(text[start : stretch.end()])
        is_alone = stretch.end() == len(text) and (not mentions or text.endswith(" is", 0, start))
        if not re.search(r"[\d\\]|[A-Za-z] ?[-+*/^=<>] ?\w", value) and not (value and is_alone):
            continue
        start = text.index(value, start)
        end = start + len(value)
        if scale := LEADING_SCALE.match(text, end):
            value = rf"{value}\times 10^{{{SCALES[scale[1]]}}}"
            end = scale.end()
        if unit := LEADING_UNIT.match(text, end) or CHANGES_THE_VALUE.match(text, end):
            value += unit[0]
            end = unit.end()
        mentions.append(_Mention(text[position:start], value, has_unit=bool(unit)))
        position = end
    return mentions


def _trimmed(stretch: str) -> str:
    """Without the sentence's punctuation, and the half of a bracket that belongs to words."""
    value = re.sub(r"[^\w)\]}%°!|']+$", "", re.sub(r"^(?:[\s,;:!?)]|\.(?!\d)|A: )+", "", stretch))
    surplus = sum(map(value.count, "([")) - sum(map(value.count, ")]"))
    if value.count("}") > value.count("{"):  # the end of a JSON object
        return value.removesuffix("}")
    if surplus > 0 and value.startswith("("):
        return value[1:]
    return value.removesuffix(")") if surplus < 0 else value


def _lists(mentions: list[_Mention]) -> list[list[_Mention]]:
    """Groups the values that are given together, as in "2 or 3" and "2 hours 30 minutes"."""
    lists = [[mentions[0]]]
    for mention in mentions[1:]:
        is_next_part = not re.search(r"\w", mention.lead) and lists[-1][-1].has_unit and mention.value[0].isdigit()
        is_joined = JOINS.fullmatch(mention.lead) or OPERATES.fullmatch(mention.lead) or is_next_part
        if is_joined and not DENIED.search(mention.lead):
            lists[-1].append(mention)
        else:
            lists.append([mention])
    return lists


def _emphasised(lists: list[list[_Mention]], written: str) -> list[_Mention] | None:
    bold = {mention.value for text in BOLD.findall(written) for mention in _mentions(latex.normalise(text))}
    return next((group for group in reversed(lists) if any(mention.value in bold for mention in group)), None)


def _last(lists: list[list[_Mention]]) -> list[_Mention]:
    """The last, but of "She sold 72 clips in 2 months" not the months."""
    stated = [group for group in lists if not _is_background(group[0])]
    return (stated or lists)[-1]


def _is_background(mention: _Mention) -> bool:
    return bool(KNOWN.search(mention.lead) or (mention.has_unit and DURATION.search(mention.lead)))
