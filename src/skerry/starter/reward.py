"""Arguments are filled by name. Any column of the tasks can be one."""

import re


def score(completion: str, answer: str, truncated: bool) -> float:
    """1 if the model finished by itself, and the last number that it wrote is the answer."""
    numbers = re.findall(r"-?\d+", completion)
    return float(not truncated and numbers[-1:] == [answer])
