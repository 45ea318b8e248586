"""The built-in rewards that compare a reply's final answer with a gold answer. They can be called from any thread."""

import re
from decimal import Decimal, InvalidOperation
from typing import Any

from skerry.answers import golds
from skerry.answers.deadline import Budget
from skerry.answers.equivalence import Comparison
from skerry.answers.final import Answer, final_answer
from skerry.answers.thinking import after_thinking
from skerry.answers.wording import spellings, unwrapped

__all__ = ["exact", "math"]


def math(completion: str, answer: Any, *, unfinished_thinking: bool = False) -> float | None:
    """1 if the completion's final answer has the value of `answer`, and else 0.

    A list in `answer` holds several right answers. The result is None if no reply could match `answer`.
    `unfinished_thinking` says that the prompt opened the thinking and the completion never closed it.
    """
    try:
        options = [_as_answer(gold) for gold in golds.math_options(answer)]
    except golds.UnusableGold:
        return None
    given = None if unfinished_thinking else _innermost_answer(completion)
    if given is None:
        return 0.0
    comparison = Comparison(Budget().same_expression)
    return float(any(comparison.matches(gold, given) for gold in options))


def exact(completion: str, answer: Any, *, unfinished_thinking: bool = False) -> float | None:
    """1 if the completion's final answer is `answer`, letter for letter, and else 0. A number is compared by value.

    `answer` and `unfinished_thinking` are as for `math`.
    """
    try:
        options = golds.options(answer)
    except golds.UnusableGold:
        return None
    reply = None if unfinished_thinking else after_thinking(completion)
    if reply is None:
        return 0.0
    reply = reply.strip()
    # A bare reply keeps its punctuation, which may be what the task is about.
    written = [completion.strip(), reply, *(unwrapped(reply) if reply.startswith("**") else ())]
    if given := final_answer(completion):
        written += spellings(given)
    return float(any(_is_exactly(text, gold) for text in written for gold in options))


def _is_exactly(text: str, gold: golds.Gold) -> bool:
    if isinstance(gold, bool):
        return text.casefold() == str(gold).casefold()
    if isinstance(gold, str):
        return text == gold
    try:
        return Decimal(text) == gold
    except InvalidOperation:
        return False


def _innermost_answer(text: str) -> Answer | None:
    """The final answer. An <answer> element may hold a box, or some working, and then the rule applies to that."""
    outer = final_answer(text)
    inner = final_answer(outer.text) if outer else None
    return inner if inner and inner.is_marked else outer


def _as_answer(gold: golds.Gold) -> Answer:
    """A gold answer may be a worked solution, as GSM8K's and MATH's are."""
    if isinstance(gold, Decimal):
        return Answer(format(gold, "f"))
    text = str(gold)
    found = _innermost_answer(text)
    is_solution = "\n" in text or re.search(r"[A-Za-z]{2} [A-Za-z]{2}.*[.!]$", text[-200:])
    return found if found and (found.is_marked or is_solution) else Answer(text, is_bare=True)
