"""The built-in rewards by name, and the one that uses Reasoning Gym's scorers."""

import functools
import json
from typing import Any

from skerry.answers.final import final_answer
from skerry.answers.thinking import after_thinking
from skerry.answers.wording import spellings

BUILT_IN = {
    "math": "skerry.rewards:math",
    "exact": "skerry.rewards:exact",
    "reasoning_gym": f"{__name__}:reasoning_gym",
    "judge": "skerry.agents.judge:judge",
}


def reasoning_gym(completion: str, task: dict[str, Any], gym: str, *, unfinished_thinking: bool = False) -> float:
    """The data set's own score of the final answer."""
    reply = "" if unfinished_thinking else (after_thinking(completion) or "").strip()
    if not reply:
        return 0.0
    scorer = _gym(gym).score_answer
    answer = final_answer(completion)
    scores = [scorer(text, task) for text in spellings(answer)] if answer else []
    if not (answer and answer.is_marked):
        # The whole reply may be the answer, such as a grid. But scorers give partial credit to any text that holds
        # the right answer somewhere, which working before a wrong closing sentence must not get.
        whole = scorer(reply, task)
        is_one_statement = answer is None or answer.text == reply
        scores.append(whole if whole >= 1 or is_one_statement or not scores else 0.0)
    return float(max(scores))


@functools.cache
def _gym(recipe: str) -> Any:
    from reasoning_gym import create_dataset

    return create_dataset(**json.loads(recipe))
