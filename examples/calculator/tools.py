import operator
from typing import Literal

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculator(a: float, operation: Literal["+", "-", "*", "/"], b: float) -> str:
    """Do one step of arithmetic.

    Args:
        a: The first number.
        operation: What to do.
        b: The second number.
    """
    return f"{OPERATIONS[operation](a, b):.15g}"
