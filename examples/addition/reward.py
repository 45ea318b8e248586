import re


def correct(completion: str, answer: int, truncated: bool) -> float:
    """1 if the reply ends by itself, and its last number is the sum."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", completion)
    return float(not truncated and bool(numbers) and float(numbers[-1]) == answer)
