"""Comparing two LaTeX expressions with SymPy. A short one can take for ever, so `deadline.py` runs this."""

import functools
import logging
import re
from fractions import Fraction
from typing import Any

import math_verify
import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, latex2sympy

from skerry.answers.values import WORDS

NORMALIZATION = NormalizationConfig(malformed_operators=True, boxed="none")
CONVERSION = ConversionConfig(lowercase_symbols=False)
# The parser takes any two numbers side by side for a mixed number, and so reads 2(3) as 5.
FACTOR = re.compile(r"(?:(?<![\w.^])\d+|\)|\\(?:frac|binom)\{\d+\}\{\d+\})(?= ?(?:\(|\\frac|\\binom))|\)(?= ?\d)")
MIXED_NUMBER = re.compile(r"(?<![\w.^])(\d+) ?(\\frac\{\d+\}\{\d+\})(?=$| ?[-+,)\]])")
TWO_NUMBERS = re.compile(r"(?<![\w.^])\d[\d.]* \d")

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time limit is off


@functools.lru_cache(maxsize=4096)  # the episodes of a group give the same few answers
def same_expression(gold: str, given: str, tolerance: Fraction) -> bool:
    """False also where one of them cannot be read."""
    try:
        return _are_equal(_parse(gold), _parse(given), tolerance)
    except Exception:  # the parser raises Exception itself, and SymPy many kinds
        return False


def _parse(text: str) -> Any:
    if TWO_NUMBERS.search(text) or WORDS.search(text):
        raise ValueError("the parser would multiply these numbers or letters")
    text = MIXED_NUMBER.sub(r"(\1+\2)", text).replace("°", r"^\circ")
    text = FACTOR.sub(r"\g<0>\\cdot ", text)
    parsed = latex2sympy(text, normalization_config=NORMALIZATION, conversion_config=CONVERSION)
    exact = {decimal: sympy.Rational(str(decimal)) for decimal in parsed.atoms(sympy.Float)}
    imaginary = {symbol: sympy.I for symbol in parsed.free_symbols if str(symbol) == "i"}
    return parsed.xreplace(exact | imaginary)


def _are_equal(gold: Any, given: Any, tolerance: Fraction) -> bool:
    if gold == given:
        return True
    if isinstance(gold, sympy.Eq) and isinstance(given, sympy.Eq):
        ratio = sympy.simplify((gold.lhs - gold.rhs) / (given.lhs - given.rhs))
        return bool(ratio.is_number and ratio.is_finite and ratio != 0)
    if isinstance(gold, sympy.Expr) and isinstance(given, sympy.Expr):
        # Not by math-verify, which rounds: to it, any two numbers under 1e-7 are equal.
        difference = (gold - given).doit()
        if tolerance and difference.is_number:
            return bool(abs(difference.evalf(30)) <= tolerance)
        return bool(difference.equals(0))
    return bool(
        math_verify.verify(gold, given, allow_set_relation_comp=True, timeout_seconds=None, raise_on_error=True)
    )
