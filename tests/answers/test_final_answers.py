"""One rule for a reply's final answer, in every built-in reward."""

import json
from decimal import Decimal

import pytest

import skerry
from skerry.agents.graders import BUILT_IN
from skerry.workers.functions import resolve

math, exact, reasoning_gym = (resolve(name, "agent.reward", BUILT_IN) for name in ("math", "exact", "reasoning_gym"))
RECIPE = json.dumps({"name": "leg_counting", "size": 1, "seed": 0})


def gym(completion, answer, **options):
    return reasoning_gym(completion, {"answer": answer}, RECIPE, **options)


@pytest.mark.parametrize("reward", [math, exact, gym])
@pytest.mark.parametrize(
    "reply",
    [
        "2 + 2 = 4, and one more.\n<answer>5</answer>",
        "<think>\nPerhaps \\boxed{4}. No.\n</think>\n\nIt is 5.",
        "#### 4\nI slipped.\n#### 5",
        "<answer>4</answer> is what I thought.\n**Answer:** 5",
        "Answer: 4\nNo: \\boxed{5}",
        "\\boxed{4}\nActually, it is 5.",
        "#### 4\nSo the total is 5.",
        "The answer is 4. No, the answer is **5**. Let me know if you need more!",
        "\\boxed{5}\nThis answer is correct, as 4 checks show.",
        "\\boxed{5}\n#### Step 4: check\nIt holds.",
        "\\boxed{5}\nIf the answer is 4, the sum is too small.",
        "I put it in \\boxed{}, and not 4: <answer>5",
        "Perhaps <answer>4</answer></think>5",
        "<think>4</think>Hm.<think>\\boxed{4}</think>5",
        "[THINK]\\boxed{4}[/THINK]5",
        "<|channel>thought\n\\boxed{4}<channel|>5",
        "analysisPerhaps \\boxed{4}.assistantfinal5",
        "<|channel|>analysis<|message|>\\boxed{4}<|end|><|start|>assistant<|channel|>final<|message|>5",
        "final5",
    ],
)
def test_only_the_last_answer_after_the_thinking_counts(reward, reply):
    assert (reward(reply, "5"), reward(reply, "4")) == (1, 0)


@pytest.mark.parametrize("reward", [math, exact, gym])
@pytest.mark.parametrize(
    "reply",
    [
        "<think>It is \\boxed{4}",
        "<think>\\boxed{4}</think>",
        "<think>Hm.</think><answer>4</answer><think>Or is it",
        "analysisThe answer is 4",
        "[THINK]#### 4",
    ],
)
def test_thinking_is_no_answer(reward, reply):
    assert reward(reply, "4") == 0


@pytest.mark.parametrize("reward", [math, exact, gym])
def test_thinking_that_the_prompt_opened_is_no_answer(reward):
    assert [reward("It is 4.", "4", unfinished_thinking=unfinished) for unfinished in (False, True)] == [1, 0]


@pytest.mark.parametrize("reward", [math, exact])
@pytest.mark.parametrize(
    "reply",
    [
        "\\boxed{4} or \\boxed{5}",
        "Answer: 4 or 5",
        "The answer is 4, or maybe 5.",
        "The answer is 4 (or 5).",
        "<answer>4, 5</answer>",
        "Either it is 4 or it is 5.",
        "4 5",
        "The answer is not 4.",
        "It is more than 4.",
        "2 + 2 = 4. I do not know.",
        "\\boxed{4}, or rather \\boxed{\\frac{1",
    ],
)
def test_a_hedge_is_paid_for_none_of_its_answers(reward, reply):
    assert (reward(reply, "4"), reward(reply, "5")) == (0, 0)


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        ("Answer: 2\\sqrt{3}", "2\\sqrt{3}", "2"),
        ("\\boxed{no}", "no", "on"),
        ("Natalia sold 72 clips in 2 months.", 72, 2),
        ("She makes **$18** from the 9 eggs.", 18, 9),
        ("The answer is 18 dollars for the 9 eggs.", 18, 9),
        ("Answer: 9 eggs * $2 = $18", 18, 9),
        ("Answer: Janet has 16 eggs and eats 7. She makes $18.", 18, 7),
        ("She sells 9 eggs and makes $18.", 18, 9),
        ("There are 18 ways to arrange the 4 books.", 18, 4),
        ("#### 4\nShe makes 18 dollars.", 18, 4),
        ("\\boxed{18}\nIf eggs cost 3, the answer would be 27.", 18, 27),
        ("Answer: 18\nExplanation: 9 times 2. So the price is 2.", 18, 2),
        ("\\begin{align*}\nx &= 9 \\cdot 2 \\\\\n&= 18\n\\end{align*}", 18, 2),
        ('{"answer": "18", "confidence": 0.9}', 18, 0.9),
        ("所以她每天赚18美元。", 18, 8),
        ("\\boxed{18 \\text{ remainder } 2}", "18 remainder 2", 18),
        ("It is 5, not 4.", 5, 4),
        ("The roots are $\\boxed{2}$ and $\\boxed{3}$.", "3, 2", 3),
        ("<answer>Since 2 + 2 = 4, it is \\boxed{5} in all 3 cases.</answer>", 5, 3),
        ("\\boxed{72}\nSo Natalia has 72 clips after 2 months.", 72, 2),
        ("It costs $1.5 million.", 1_500_000, 1.5),
        ("The answer is B because 4 is even.", "B", "A"),
        ("No, it is not even.", "no", "even"),
        ("So \\boxed{3}", "We have $x = 2$, so $y = \\boxed{3}$ for all 4.", "It is $\\boxed{4}$, not 3."),
    ],
)
def test_math_finds_the_value_among_words(reply, right, wrong):
    assert (math(reply, right), math(reply, wrong)) == (1, 0)


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        ("4", Decimal("4.00"), "4.00"),
        ("The capital of France is Paris.", "Paris", "paris"),
        ("Answer: St. Louis", "St. Louis", "St"),
        ("Hello.", "Hello.", "Hello"),
        ("a\nb", "a\nb", "b"),
        ("<answer>\n#### #\n# ## #\n</answer>", "#### #\n# ## #", "#"),
        ("Answer:\n1 2\n3 4", "1 2\n3 4", "3 4"),
        ("analysis", "analysis", "final"),
    ],
)
def test_exact_compares_letter_for_letter(reply, right, wrong):
    assert (exact(reply, right), exact(reply, wrong)) == (1, 0)


def test_the_built_in_rewards_are_public():
    assert (skerry.rewards.math, skerry.rewards.exact) == (math, exact)


@pytest.mark.parametrize(
    "piece", ["\\boxed{", "\\boxed{1},", "<answer>", "answer: ", "#### ", "$$", "9", "1,", "(", " "]
)
def test_a_huge_reply_gets_its_score(piece):
    reply = "x" + piece * 500_000
    assert (math(reply, 4), exact(reply, 4)) == (0, 0)
    assert math(reply + "</think>It is 4.", 4) == 1
