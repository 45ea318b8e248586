"""The built-in rewards."""

import functools
import json
import logging
import re
import threading
from decimal import Decimal, InvalidOperation
from typing import Any

BUILT_IN = {name: f"{__name__}:{name}" for name in ("math", "exact", "reasoning_gym")}
BUILT_IN["judge"] = "skerry.agents.judge:judge"
MATH_SECONDS = 5
# GSM8K's way to mark an answer. A Markdown heading starts the same way, so only a bare number counts.
MARKED_NUMBER = re.compile(r"####[ \t]*(-?\$?\d[\d,]*(?:\.\d+)?)\.?[ \t]*$", re.MULTILINE)
GROUPED_NUMBER = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")


def exact(completion: str, answer: Any) -> float:
    """1 if the completion is the answer, apart from space around it. A list holds several right answers."""
    if isinstance(answer, list):
        return max((exact(completion, option) for option in answer), default=0.0)
    if isinstance(answer, bool):
        return float(completion.strip().casefold() == str(answer).casefold())
    if isinstance(answer, int | float):
        try:
            return float(Decimal(completion) == Decimal(str(answer)))
        except InvalidOperation:
            return 0.0
    return float(completion.strip() == str(answer).strip())


def math(completion: str, answer: Any) -> float | None:
    """1 if the completion's final answer has the gold answer's value. None if the gold answer cannot be read."""
    import math_verify  # slow to import, and only workers need it

    # Its time limits use signals, which work only on the main thread; it warns at each call without them.
    seconds: Any = MATH_SECONDS if threading.current_thread() is threading.main_thread() else None
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    options = answer if isinstance(answer, list) else [answer]
    golds = [gold for option in options if (gold := _parse_gold(_as_text(option), seconds))]
    if not golds:
        return None
    marked = MARKED_NUMBER.search(completion)
    given = math_verify.parse(marked[1] if marked else completion, parsing_timeout=seconds)
    return float(any(math_verify.verify(gold, given, timeout_seconds=seconds) for gold in golds))


def reasoning_gym(completion: str, task: dict[str, Any], gym: str) -> float:
    """The data set's own score, of the last <answer> element or else of the whole completion."""
    answer = completion.rpartition("<answer>")[2].partition("</answer>")[0].strip()
    return float(_gym(gym).score_answer(answer, task))


@functools.cache
def _gym(recipe: str) -> Any:
    from reasoning_gym import create_dataset

    return create_dataset(**json.loads(recipe))


def _as_text(answer: Any) -> str:
    # Python writes 0.00001 as 1e-05, which LaTeX reads as e - 5.
    return format(Decimal(str(answer)), "f") if isinstance(answer, float) else str(answer)


@functools.lru_cache(maxsize=1024)
def _parse_gold(answer: str, seconds: Any) -> list[Any]:
    import math_verify

    answer = answer.rpartition("####")[2].strip()
    if not answer:
        return []
    if GROUPED_NUMBER.fullmatch(answer):
        answer = answer.replace(",", "")
    is_prose = re.search(r"\\boxed|\$.+\$|\\[(\[]|(?<![\\{\w])[A-Za-z]{3,}\s", answer)
    return math_verify.parse(
        answer if is_prose else f"${answer}$", parsing_timeout=seconds, fallback_mode="no_fallback"
    )
