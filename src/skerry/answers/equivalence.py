"""Whether an answer has the value of a gold answer. Lists and plain numbers are settled here, without SymPy."""

import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

from skerry.answers import latex
from skerry.answers.final import MAX_LINE, Answer
from skerry.answers.units import split_unit
from skerry.answers.values import PRODUCT, stated_value
from skerry.answers.wording import DOUBT, predicate

MAX_DEPTH = 20  # of brackets, beyond which an answer is compared as text
ROUNDED_DIGITS = 6  # a decimal with this many may be the rounding of the other value

WORDS_ONLY = re.compile(rf"(?!{PRODUCT}$)[^\W\d_]{{2,}}(?:[ ,'-]+[^\W\d_]+)*")
CHOICE = re.compile(r"\(?([A-J])\)?")
CHOSEN = re.compile(r"(?:(?i:option|choice) )?(?:\( ?([A-Ja-j]) ?\)|([A-J])(?=$|[.:),]| [a-z]{2})|([a-j])$)")
ANY_CHOICE = re.compile(r"\([A-J]\)|(?:\b(?:or|and)|,) [A-J]\b")
DECIMAL = re.compile(r"[-+]?\d+(?:\.(\d+))?(?:[eE][-+]?\d{1,3})?")
FRACTION = re.compile(r"([-+]?)(?:(\d*)\\frac\{(-?\d+)\}\{(-?\d*[1-9]\d*)\}|(\d+)/(\d*[1-9]\d*))")
REPEATING = re.compile(r"(-?)(\d+)\.(\d*)\\(?:overline|bar)\{?(\d+)\}?")
# Words beside a value that are part of the answer, as in "June 20" and "5 east".
QUALIFIER = re.compile(
    r"\b(?:January|February|March|April|May|June|July|August|September|October|November|December|BC|AD"
    r"|(?i:(?:north|south)(?:east|west)?|east|west|odd|even|(?:counter)?clockwise))\b"
)
TIGHT_LIST = re.compile(r"-?\d+(?:,[1-9]\d\d)+")
INEQUALITY = re.compile(r"[<>]|\\[lg]e")
MATRIX = re.compile(r"\\begin\{pmatrix\}((?:(?!\\begin).)*)\\end\{pmatrix\}")
EQUALS = r"(?<![<>!])=|\\in(?![a-z])"
VARIABLE = re.compile(r"(?:[A-Za-z]{1,3}|\\[a-z]+)(?:_\{?\w+\}?)?(?:\^\{-1\})?(?: ?\([a-z]\))?|\([a-z, ]+\)")


class Comparison:
    """Compares answers with gold answers. `same_expression` decides what takes algebra."""

    def __init__(self, same_expression: Callable[[str, str, Fraction], bool]) -> None:
        self._same_expression = same_expression

    def matches(self, gold: Answer, given: Answer) -> bool:
        if max(len(gold.text), len(given.text)) > MAX_LINE:
            return gold.text == given.text
        gold_text, given_text = latex.normalise(gold.text), latex.normalise(given.text)
        if gold_text == given_text:
            return bool(gold_text) or gold.text == given.text
        if choice := CHOICE.fullmatch(gold_text):
            return _chosen_letter(given_text) == choice[1]
        if WORDS_ONLY.fullmatch(gold_text):
            return _says(given_text, gold_text)
        if labelled := re.fullmatch(r"\(([A-E])\) ?(.+)", gold_text):  # either part of "(B) 12" will do
            letter = _chosen_letter(given_text)
            return letter == labelled[1] if letter else self.matches(Answer(labelled[2]), given)
        gold_words, given_words = _qualifiers(gold_text), _qualifiers(given_text)
        if gold_words and given_words and gold_words != given_words:
            return False
        return self._same_values(gold, given)

    def _same_values(self, gold: Answer, given: Answer) -> bool:
        gold_value, given_value = stated_value(gold), stated_value(given)
        if not gold_value or not given_value or max(_depth(gold_value), _depth(given_value)) > MAX_DEPTH:
            return False
        if self._same(gold_value, re.sub(r"^\([A-E]\) ?(?=[\d\\-])", "", given_value)):
            return True
        # "120,240" is one number, unless the other side shows that a list is meant.
        if "," in gold_value and TIGHT_LIST.fullmatch(given.text):
            return self._same(gold_value, given.text)
        return "," in given_value and bool(TIGHT_LIST.fullmatch(gold.text)) and self._same(gold.text, given_value)

    def _same(self, gold: str, given: str) -> bool:
        if _squeezed(gold) == _squeezed(given):
            return True
        golds, givens = _items(gold), _items(given)
        if len(golds) > 1 or len(givens) > 1:
            return self._same_lists(golds, givens)
        given = _exact_side(given, gold)
        gold_sides, given_sides = latex.split(gold, EQUALS), latex.split(given, EQUALS)
        if len(gold_sides) > 1 or len(given_sides) > 1:
            return self._same_equations(gold_sides, given_sides)
        gold_parts, given_parts = latex.split(gold, r"\\cup"), latex.split(given, r"\\cup")
        if len(gold_parts) == len(given_parts) > 1:
            return self._same_in_any_order(gold_parts, given_parts)
        return self._same_bracketed(gold, given)

    def _same_lists(self, golds: list[str], givens: list[str]) -> bool:
        """At least one of them has several items that no bracket holds."""
        if len(golds) > 1 and len(givens) > 1:
            names = {gold.partition("=")[0].strip() for gold in golds if "=" in gold}
            is_ordered = len(names) > 1 and "_" not in golds[0] and not any("=" in given for given in givens)
            return (self._same_in_order if is_ordered else self._same_in_any_order)(golds, givens)
        if len(golds) > 1 and all(map(INEQUALITY.search, golds)):
            return self._same_in_any_order(golds, latex.split(givens[0], r"\\cup"))
        if len(golds) > 1:
            brackets, inner = latex.unbracket(latex.split(givens[0], EQUALS)[-1])
            compare = self._same_in_any_order if brackets == "{}" else self._same_in_order
            return compare(golds, _items(inner))
        if all(self._same(golds[0], given) for given in givens):  # as in "1/2, or 0.5"
            return True
        if all(map(INEQUALITY.search, givens)):  # as in "x < 1 or x > 2"
            return self._same_in_any_order(latex.split(golds[0], r"\\cup"), givens)
        brackets, inner = latex.unbracket(latex.split(golds[0], EQUALS)[-1])
        if brackets == "{}":
            return self._same_in_any_order(_items(inner), givens)
        if all(re.match(r"[a-z] ?=", given) for given in givens):
            givens = sorted(givens, key=lambda given: given[0])
        return brackets == "()" and self._same_in_order(_items(inner), givens)

    def _same_equations(self, gold: list[str], given: list[str]) -> bool:
        """Each comes as its sides. A name in front, as in "x = 3", may be left out."""
        if len(gold) == 1:
            return self._same(gold[0], given[-1])
        is_assignment = bool(VARIABLE.fullmatch(gold[0]))
        if len(given) == 1:
            return (is_assignment or len(gold) > 2) and self._same(gold[-1], given[0])
        if is_assignment and _squeezed(gold[0]) == _squeezed(given[0]):
            return self._same(gold[-1], given[-1])
        return self._same_expression(f"{gold[0]}={gold[-1]}", f"{given[0]}={given[-1]}", Fraction(0))

    def _same_bracketed(self, gold: str, given: str) -> bool:
        """Tuples, intervals, sets and matrices, or else single values."""
        gold_brackets, gold_inner = latex.unbracket(_as_tuple(gold))
        given_brackets, given_inner = latex.unbracket(_as_tuple(given))
        golds, givens = _items(gold_inner), _items(given_inner)
        if len(golds) > 1 and len(givens) > 1:
            compare = self._same_in_any_order if gold_brackets == "{}" else self._same_in_order
            return gold_brackets == given_brackets and compare(golds, givens)
        if len(golds) == len(givens) and {gold_brackets, given_brackets} & {"()", "{}"}:
            return self._same(gold_inner, given_inner)
        return self._same_quantity(gold, given)

    def _same_in_order(self, golds: list[str], givens: list[str]) -> bool:
        return len(golds) == len(givens) and all(map(self._same, golds, givens, strict=True))

    def _same_in_any_order(self, golds: list[str], givens: list[str]) -> bool:
        if len(golds) != len(givens):
            return False
        left = list(givens)
        for gold in golds:
            match = next((given for given in left if self._same(gold, given)), None)
            if match is None:
                return False
            left.remove(match)
        return True

    def _same_quantity(self, gold: str, given: str) -> bool:
        gold, gold_unit = split_unit(gold)
        given, given_unit = split_unit(given)
        if gold_unit and given_unit and gold_unit != given_unit:
            return False
        if gold_unit == "%" != given_unit and self._same_number(gold, given, Fraction(1, 100)):
            return True
        if given_unit == "%" != gold_unit and self._same_number(gold, given, Fraction(100)):
            return True
        if (":" in gold and ":" in given) or gold_unit in ("am", "pm"):  # 4:30 is no 2:15
            return _clock(gold) == _clock(given)
        return _squeezed(gold) == _squeezed(given) or self._same_number(gold, given)

    def _same_number(self, gold: str, given: str, factor: Fraction = Fraction(1)) -> bool:
        """Whether `given` is `factor` times `gold`."""
        gold_number, given_number = _number(gold), _number(given)
        tolerance = max(_rounding(gold) * factor, _rounding(given))
        if gold_number is not None and given_number is not None:
            return abs(gold_number * factor - given_number) <= tolerance
        gold = gold if gold_number is None else _as_latex(gold_number)
        given = given if given_number is None else _as_latex(given_number)
        return self._same_expression(gold if factor == 1 else rf"({gold})\cdot {_as_latex(factor)}", given, tolerance)


def _chosen_letter(text: str) -> str | None:
    """The one letter of a multiple choice that the text picks."""
    text = text if CHOSEN.match(text) and not text.startswith("I ") else predicate(text)
    chosen = CHOSEN.match(text)
    if not chosen or ANY_CHOICE.search(text, chosen.end()):
        return None
    return chosen[chosen.lastindex or 0].upper()


def _says(text: str, words: str) -> bool:
    """Whether the text is these words, or a plain statement of them."""
    words = words.casefold()
    head, _, reason = text.casefold().partition(", ")
    if head == words and words in ("yes", "no", "true", "false"):
        return not re.search(r"\b(?:or|maybe|yes|true|false)\b|^no$", reason)
    before = text.casefold().removesuffix("!").removesuffix(words)
    if len(before) >= len(text.removesuffix("!")) or DOUBT.search(before) or " and " in before:
        return False
    return bool(re.fullmatch(r"(?:.*\b(?:is|are|was|be|it's|on|to):? )?(?:an? |the )?", before))


def _qualifiers(text: str) -> list[str]:
    return [word.casefold() for word in QUALIFIER.findall(text)]


def _items(text: str) -> list[str]:
    """The items of a list, where "a ± b" is two."""
    items = []
    for item in filter(None, latex.split(text, "[,;]")):
        has_both_signs = len(re.findall(r"\\pm(?![a-z])", item)) == 1 and not latex.unbracket(item)[0]
        items += [item.replace(r"\pm", sign) for sign in "+-"] if has_both_signs else [item]
    return items


def _exact_side(given: str, gold: str) -> str:
    """Of "√2 ≈ 1.41", the side that has the gold answer's form."""
    *exact, rounded = latex.split(given, r"\\approx")
    if not exact:
        return given
    value = latex.split(exact[0], EQUALS)[-1]
    is_rounding_asked = DECIMAL.fullmatch(gold) and not DECIMAL.fullmatch(value)
    return rounded if not value or VARIABLE.fullmatch(value) or is_rounding_asked else exact[0]


def _as_tuple(text: str) -> str:
    """A matrix as a tuple of its rows. Any other text stays as it is."""
    matrix = MATRIX.fullmatch(text)
    if not matrix:
        return text
    rows = [row.strip().replace("&", ",") for row in matrix[1].split("\\\\") if row.strip()]
    return "(" + ",".join(f"({row})" if "," in row else row for row in rows) + ")"


def _number(text: str) -> Fraction | None:
    """The exact value of a decimal, a fraction or a mixed number."""
    text = _squeezed(text)
    if DECIMAL.fullmatch(text):
        return Fraction(Decimal(text))
    if fraction := FRACTION.fullmatch(text):
        sign, whole, numerator, denominator = fraction[1], fraction[2], *filter(None, fraction.groups()[2:])
        value = int(whole or 0) + Fraction(int(numerator), int(denominator))
    elif repeating := REPEATING.fullmatch(text):
        sign, whole, once, period = repeating.groups()
        value = (int(whole + once) + Fraction(int(period), 10 ** len(period) - 1)) / 10 ** len(once)
    else:
        return None
    return -value if sign == "-" else value


def _rounding(text: str) -> Fraction:
    """How far a decimal may be from the value that it stands for. A short one stands for itself."""
    decimal = DECIMAL.fullmatch(text)
    if not decimal or not decimal[1] or "e" in text.lower():
        return Fraction(0)
    places = len(decimal[1])
    digits = len(text.replace(".", "").lstrip("-+0"))
    if min(places, digits) < ROUNDED_DIGITS:
        return Fraction(0)
    return Fraction(1, 2 * 10 ** (places - max(0, digits - 15)))  # a float's digits after the 15th are noise


def _as_latex(number: Fraction) -> str:
    return rf"\frac{{{number.numerator}}}{{{number.denominator}}}"


def _clock(text: str) -> list[str]:
    return [part.strip().lstrip("0") for part in text.removesuffix(":00").split(":")]


def _squeezed(text: str) -> str:
    """Without spaces, but for those that part two numbers."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def _depth(text: str) -> int:
    depth = deepest = 0
    for bracket in re.findall(r"[(\[{}\])]", text):
        depth += 1 if bracket in latex.OPENERS else -1
        deepest = max(deepest, depth)
    return deepest
