"""The gold answers that the built-in rewards can compare a reply with."""

import ast
import contextlib
import datetime
import re
import uuid
from decimal import Decimal
from fractions import Fraction
from typing import Any

Gold = str | bool | Decimal
# How pandas and spreadsheets write a number that is missing.
NO_NUMBER = re.compile(r"nan|<NA>|#?n/a|#(?:DIV/0|VALUE|REF|NUM|NULL)!|#NAME\?", re.IGNORECASE)
# A list of answers, as a CSV file holds it. Without the quotes it would be an interval.
QUOTED_LIST = re.compile(r"""\s*\[(?:\s*(?:"[^"]*"|'[^']*')\s*(?:,|(?=\])))+\]\s*""")


class UnusableGold(ValueError):
    """No reply could match it. The message continues a sentence that names the gold answer."""


def options(answer: Any) -> list[Gold]:
    """The right answers that one value of the answer column stands for."""
    if hasattr(answer, "tolist"):  # NumPy's arrays and scalars
        answer = answer.tolist()
    if not isinstance(answer, list | tuple | set | frozenset):
        return [_gold(answer)]
    if not answer:
        raise UnusableGold("is an empty list")
    return [_gold(option) for option in answer]


def math_options(answer: Any) -> list[Gold]:
    """As `options`, where text that stands for a missing number is no answer either. In a CSV file, NaN is text."""
    if isinstance(answer, str) and QUOTED_LIST.fullmatch(answer):
        with contextlib.suppress(ValueError, SyntaxError):
            answer = ast.literal_eval(answer.strip())
    found = options(answer)
    if missing := next((gold for gold in found if isinstance(gold, str) and NO_NUMBER.fullmatch(gold)), None):
        raise UnusableGold(f"holds {missing}")
    return found


def _gold(value: Any) -> Gold:
    if isinstance(value, bool):
        return value
    if isinstance(value, int | float | Decimal):
        number = Decimal(str(value))
        if number.is_nan():
            raise UnusableGold("holds NaN")
        return number
    if isinstance(value, str | Fraction | datetime.date | datetime.time | uuid.UUID):
        if not str(value).strip():
            raise UnusableGold("holds empty text")
        return str(value).strip()
    kind = "null" if value is None else f"a value of type {type(value).__name__}"
    raise UnusableGold(f"holds {kind}")
