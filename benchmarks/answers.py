"""How often `math` pays a wrong answer or refuses a right one, after GSM8K's test workings, in each form of answer."""

import argparse
import json
import random
import re
import time
from pathlib import Path

from skerry.agents.graders import BUILT_IN
from skerry.workers.functions import resolve

FORMS = {
    "box": r"So the result is $\boxed{@}$.",
    "tag": "<answer>@</answer>",
    "hashes": "#### @",
    "label": "Answer: @",
    "bold label": "**Final answer:** @",
    "the answer is": "The answer is @.",
    "closing sentence": "It is @.",
    "closing, with words": "That leaves us with @ in total.",
}
# The capitals stand for the working, the other answer and the final answer.
LAYOUTS = {
    "no thinking": "WORKING\nFINAL",
    "thinking": "<think>\nWORKING\nOTHER\n</think>\n\nWORKING\nFINAL",
    "opened by the template": "WORKING\nOTHER\n</think>\n\nFINAL",
}


def wrong_answer(working: str, gold: str, draws: random.Random) -> str:
    """Another number of the working, which a careless reader would take, or else the gold answer plus one."""
    value = int(gold.replace(",", ""))
    others = sorted({int(number) for number in re.findall(r"\d+", working)} - {value})
    return str(draws.choice([*others, value + 1]))


def reply(layout: str, form: str, working: str, final: str, other: str) -> str:
    answered = layout.replace("FINAL", form.replace("@", final)).replace("OTHER", form.replace("@", other))
    return answered.replace("WORKING", working)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with GSM8K's test.jsonl")
    lines = (parser.parse_args().data / "test.jsonl").read_text(encoding="utf-8").splitlines()
    math = resolve("math", "agent.reward", BUILT_IN)
    draws = random.Random(0)
    problems = []
    for line in lines:
        solution = json.loads(line)["answer"]
        working, _, gold = solution.rpartition("\n#### ")
        problems.append((solution, working, gold, wrong_answer(working, gold, draws)))

    print(f"| Form | Layout | Wrong answers paid, of {len(problems):,} | Right answers refused |\n|---|---|---|---|")
    start = time.process_time()
    for form_name, form in FORMS.items():
        for layout_name, layout in LAYOUTS.items():
            paid = refused = 0
            for solution, working, gold, wrong in problems:
                paid += math(reply(layout, form, working, wrong, gold), solution) == 1
                refused += math(reply(layout, form, working, gold, wrong), solution) != 1
            print(f"| {form_name} | {layout_name} | {paid} | {refused} |")
    replies = 2 * len(FORMS) * len(LAYOUTS) * len(problems)
    print(f"\n{replies:,} replies, {1000 * (time.process_time() - start) / replies:.2f} ms of CPU time each")


if __name__ == "__main__":
    main()
