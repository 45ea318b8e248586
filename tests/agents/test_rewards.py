"""The built-in rewards, and users' functions in both forms."""

import asyncio
import math
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from in_workers import said

import skerry
from skerry.agents.rewards import Rewards
from skerry.config import AgentConfig
from skerry.records import Task

TASK = Task(0, {"prompt": "Say it.", "answer": 27, "level": 3}, "Say it.", 27)


def scored(completions, task=TASK, local=False, **settings):
    async def main():
        rewards = Rewards(AgentConfig(**settings), local=local)
        opening = [{"role": "user", "content": task.prompt}] if isinstance(task.prompt, str) else task.prompt
        episodes = [said(text, opening) for text in completions]
        try:
            await rewards.start()
            await asyncio.gather(*(rewards.score_episode(task, episode, 5) for episode in episodes))
            await rewards.score_group(task, episodes)
        finally:
            await rewards.close()
        return episodes

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("answer", "completion", "reward"),
    [
        (0, "The answer is 0.", 1),
        ("0", "The answer is 5.", 0),
        (27, "So it is 27.0", 1),
        (27.0, r"\boxed{27}", 1),
        ("8,000", "She earns $8000.", 1),
        ("8000", "She earns $8,000.", 1),
        ("48/2 = 24, and 48 + 24 = 72\n#### 72", "There are 72 clips.", 1),
        ("48/2 = 24, and 48 + 24 = 72\n#### 72", "There are 24 clips.", 0),
        (72, "The answer is 72. I hope that this helps!", 1),
        (72, r"So \boxed{72}. That took 3 steps.", 1),
        (72, "#### 72\nQuestion: Tom has 5 apples", 1),
        (r"\frac{1}{2}", "It is 0.5", 1),
        (0.00001, "0.00001", 1),
        (-3, "3", 0),
        (["4", "5"], "5", 1),
        (72, "", 0),
        ("", "72", None),
    ],
)
def test_math_compares_by_value(answer, completion, reward):
    assert skerry.rewards.math(completion, answer) == reward


def test_math_scores_off_the_main_thread_and_in_workers():
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(skerry.rewards.math, "It is 12.", "12").result() == 1
        episodes = thread.submit(scored, ["It is 27.", "It is 28."], reward="math", workers=1).result()
    assert [episode.reward for episode in episodes] == [1, 0]


@pytest.mark.parametrize(
    ("answer", "completion", "reward"),
    [("007", " 007\n", 1), ("007", "7", 0), (0, "0", 1), (27.0, "27", 1), (27, "x", 0), (["a", "b"], "b", 1)],
)
def test_exact(answer, completion, reward):
    assert skerry.rewards.exact(completion, answer) == reward


def test_a_reward_that_is_missing_or_broken_is_never_zero():
    def judge(completion):
        return {"one": 1, "none": None, "nan": math.nan, "inf": math.inf, "text": "1"}[completion]

    episodes = scored(["one", "none", "nan", "inf", "text", "unknown"], reward=judge)
    assert [episode.reward for episode in episodes] == [1] + [None] * 5
    assert [episode.drop_reason for episode in episodes] == [None, "unscored"] + ["reward_error"] * 4
    assert "KeyError: 'unknown'" in episodes[-1].error
    assert "in judge" in episodes[-1].error


def test_workers_that_loop_or_die_are_replaced():
    def judge(completion):
        while completion == "loop":
            pass
        return os._exit(3) if completion == "die" else os.getpid()

    *stuck, died, good = scored(
        ["loop", "loop", "loop", "die", "good"], reward=judge, workers=2, timeout=2, on_timeout="drop"
    )
    assert [episode.drop_reason for episode in stuck] == ["timeout"] * 3
    assert (died.drop_reason, "exited with code 3" in died.error) == ("reward_error", True)
    assert good.reward != os.getpid()
    with pytest.raises(ProcessLookupError):
        os.kill(int(good.reward), 0)


def test_arguments_are_filled_by_name_and_parts_are_weighed():
    async def seen(task, prompt, answer, completion, messages, truncated, seed, level, scale, offset=0):
        given = [task["level"], prompt, answer, completion, len(messages), truncated, seed, level, scale, offset]
        return {"score": 2, "length": len(completion), "given": given}

    async def silent():
        return None

    parts = {"seen": {"fn": seen, "weight": 0.5, "args": {"offset": 9}}, "silent": silent, "exact": "exact"}
    (episode,) = scored(["27"], reward=parts, args={"scale": 8}, success="exact")
    assert episode.info == {"given": [3, "Say it.", 27, "27", 2, False, 5, 3, 8, 9]}
    assert (episode.reward, episode.success, episode.parts) == (2, 1, {"seen": 2, "length": 2, "exact": 1})


def test_a_function_in_trls_form_is_called_once_a_group_with_its_keywords():
    calls = []

    async def judge(completions, **others):
        calls.append({"completions": completions} | others)
        return [1.0, None]

    episodes = scored(["a", "bc"], reward=judge, local=True)
    (call,) = calls
    assert (call["completions"], call["completion_ids"]) == (["a", "bc"], [[2], [2, 2]])
    assert (call["prompts"], call["level"], call["trainer_state"].global_step) == (["Say it."] * 2, [3, 3], 0)
    assert [(episode.reward, episode.drop_reason) for episode in episodes] == [(1, None), (None, "unscored")]


def test_every_function_in_trl_rewards_works_unchanged():
    import trl.rewards

    chat, texts = [{"role": "user", "content": "Half?"}], [r"<think>hm</think> \boxed{0.5}", r"\boxed{2}"]
    args = {
        "get_cosine_scaled_reward": {"max_len": 40},
        "get_soft_overlong_punishment": {"max_completion_len": 20, "soft_punish_cache": 5},
    }
    names = [name for name in trl.rewards.__all__ if callable(getattr(trl.rewards, name))]
    parts = {name: {"fn": f"trl.rewards:{name}", "args": args.get(name, {})} for name in names}
    parts["made in Python"] = trl.rewards.get_repetition_penalty_reward()
    episodes = scored(texts, Task(0, {"prompt": chat, "solution": r"$\frac{1}{2}$"}, chat), reward=parts, workers=1)
    given = {
        "completions": [[{"role": "assistant", "content": text}] for text in texts],
        "solution": [r"$\frac{1}{2}$"] * 2,
    }
    for name in names:
        function = getattr(trl.rewards, name)
        function = function(**args.get(name, {})) if name.startswith("get_") else function
        expected = function(**given, completion_ids=[[2] * len(text) for text in texts])
        assert [episode.parts[name] for episode in episodes] == expected
    assert (len(names), [episode.parts["accuracy_reward"] for episode in episodes]) == (6, [1, 0])


def test_a_reward_file_can_import_its_neighbours_in_workers(tmp_path):
    (tmp_path / "neighbour_of_reward.py").write_text("VALUE = 0.25")
    (tmp_path / "math.py").write_text("from neighbour_of_reward import VALUE\ndef score(): print('hi'); return VALUE")
    assert scored(["x"], reward=f"{tmp_path / 'math.py'}:score")[0].reward == 0.25


def test_a_reward_may_be_annotated_with_names_that_only_a_type_checker_imports():
    def length(completion: Text) -> Score:  # noqa: F821
        return len(completion)

    assert [episode.reward for episode in scored(["abc"], reward=length, local=True)] == [3]
