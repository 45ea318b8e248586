"""Resuming, or running a finished run again, with other settings, code or files."""

import asyncio
import collections
import datetime
import decimal
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file
from whole_runs import as_file, changed, column, events, low_share, notices, train, trained_answers, write_tasks

import skerry
from skerry import cli
from skerry.errors import Interrupted
from skerry.models.policy import Policy
from skerry.run.chores import Chores

KEY = "sk-live-0123456789abcdef"


@pytest.fixture
def project(project):
    return changed(project, agent={"reward": low_share}, debug=True)


@pytest.fixture
def train_until(monkeypatch):
    """Trains, and stops with SIGTERM after a step, once each group that has started has finished and waits."""

    def stopped(step, settings, **changes):
        between_steps = Chores.between_steps

        async def then_stop(chores):
            await between_steps(chores)
            ledger = chores.run.ledger
            if ledger.step == step:
                while ledger.open.keys() - ledger.settled.keys():
                    await asyncio.sleep(0.01)
                os.kill(os.getpid(), signal.SIGTERM)
                await chores.stop_signal.guard(asyncio.Event().wait())

        with monkeypatch.context() as patch:
            patch.setattr(Chores, "between_steps", then_stop)
            with pytest.raises(Interrupted):
                train(settings, **changes)
        return Path(settings["output"])

    return stopped


def saved(run):
    return sorted(int(path.name[5:]) for path in Path(run, "checkpoints").iterdir())


def stored_bytes(run):
    return b"".join(path.read_bytes() for path in Path(run).rglob("*") if path.is_file())


def trained(run, since=1):
    return [e for e in skerry.episodes(run) if e["step"] >= since and e["drop_reason"] is None]


@pytest.mark.parametrize("edited", ["reward.py", "scale_of_reward.py"])
def test_groups_that_waited_are_drawn_again_once_the_reward_is_fixed(project, tmp_path, train_until, edited):
    (tmp_path / "scale_of_reward.py").write_text("BONUS = 0\n")
    (tmp_path / "reward.py").write_text(
        "import scale_of_reward\nBONUS = 0\ndef score(completion):\n"
        "    return len(completion) % 2 + BONUS + scale_of_reward.BONUS\n"
    )
    project = changed(project, steps=4, rollout={"max_staleness": 2}, agent={"reward": f"{tmp_path}/reward.py:score"})
    run = train_until(1, project, debug=False)
    (tmp_path / edited).write_text((tmp_path / edited).read_text().replace("BONUS = 0", "BONUS = 100"))
    train(project, debug=False)
    assert min(episode["reward"] for episode in trained(run, since=2)) >= 100
    assert sorted(trained_answers(run)) == list(range(8))
    assert skerry.audit(run)["groups"] == {"started": 12, "trained": 8, "pending": 0, "dropped": {"outdated": 4}}
    assert "the code of the agent or its rewards" in notices(run)


def test_fewer_epochs_train_each_task_once_and_more_epochs_then_train_the_rest(project, train_until):
    del project["steps"]
    project = changed(project, rollout={"max_staleness": 3})
    run = train_until(2, project, epochs=3)
    assert sorted(trained_answers(train(project, epochs=1))) == list(range(8))
    assert skerry.audit(run)["groups"]["pending"] == 0
    assert sorted(trained_answers(train(project, epochs=2))) == sorted([*range(8)] * 2)
    assert skerry.audit(run)["balanced"]


def test_fewer_epochs_than_were_trained_are_refused(project, train_until):
    del project["steps"]
    train_until(5, project, epochs=3)
    with pytest.raises(skerry.UsageError, match="epochs = 1, but"):
        train(project, epochs=1)


def test_fewer_steps_leave_no_group_pending(project, train_until):
    project = changed(project, rollout={"max_staleness": 3})
    run = train_until(1, project, steps=9)
    assert skerry.audit(train(project, steps=2))["groups"]["dropped"] == {"surplus": 4}
    assert sorted(trained_answers(train(project, steps=4))) == list(range(8))
    assert skerry.audit(run)["balanced"]


@pytest.mark.parametrize(
    ("change", "key", "values"),
    [
        ({"rollout": {"group_size": 6}}, "rollout.group_size", [4, 6]),
        ({"rollout": {"max_staleness": 0}}, "rollout.max_staleness", [2, 0]),
        ({"rollout": {"groups_per_step": 1}}, "rollout.groups_per_step", [2, 1]),
        ({"rollout": {"temperature": 0.5}}, "rollout.temperature", [1.0, 0.5]),
        ({"algorithm": {"estimator": "gae"}}, "algorithm.estimator", ["grpo", "gae"]),
        ({"data": {"system": "Be brief."}}, "data.system", [None, "Be brief."]),
        ({"agent": {"reward": "exact"}}, "agent.reward.exact.fn", [None, "exact"]),
    ],
)
def test_a_harmless_change_resumes_holds_from_the_next_step_and_is_recorded(
    project, train_until, capsys, change, key, values
):
    del project["steps"]
    project = changed(project, rollout={"max_staleness": 2}, optimizer={"lr": 0.0})
    run = train_until(1, project)
    project = changed(project, **change)
    train(project)
    assert events(run, "run_resumed")[0]["changes"][key] == values
    assert key in capsys.readouterr().err
    assert sorted(trained_answers(run)) == list(range(8))
    assert skerry.audit(run)["balanced"]
    rollout = project["rollout"]
    sizes = collections.Counter(episode["step"] for episode in trained(run, since=2))
    assert set(sizes.values()) == {rollout["group_size"] * rollout["groups_per_step"]}
    assert events(run, "run_resumed")[0]["steps"] == max(sizes)
    assert max(column(run, "rollout/staleness/max")[1:]) <= rollout["max_staleness"]
    assert max(column(run, "train/train_rollout_logprob_abs_diff") or [0]) < 1e-4


async def near_the_answer(completion, answer):
    return answer + await low_share(completion)


def test_answers_may_be_corrected_and_columns_renamed_but_rows_may_not_move(project, train_until):
    project = changed(project, steps=4, agent={"reward": near_the_answer}, rollout={"max_staleness": 2})
    rows = [{"prompt": f"Task {index}", "answer": index, "note": ""} for index in range(8)]
    run = train_until(1, project, data={"train": rows})
    with pytest.raises(skerry.UsageError, match=r"data\.train has changed"):
        train(project, data={"train": rows[::-1]})
    corrected = [row | {"answer": row["answer"] + 100} for row in rows]
    train(project, data={"train": corrected, "rename": {"note": "remark"}})
    assert min(episode["reward"] for episode in trained(run, since=2)) >= 100
    assert sorted(answer % 100 for answer in trained_answers(run)) == list(range(8))


def test_a_prompt_that_would_change_the_held_out_rows_is_refused(project):
    rows = [{"prompt": f"Task {index}", "topic": f"Topic {index % 2}"} for index in range(8)]
    project = changed(project, data={"train": rows, "holdout": 0.25})
    train(project, steps=1)
    with pytest.raises(skerry.UsageError, match="held-out rows has changed"):
        train(project, data={"prompt": "topic"})
    assert column(train(project, data={"template": "Do: {{ prompt }}"}), "step") == [0, 1, 2]


async def asks_a_server(completion, api_key, k, server, scale):
    if len(completion) % 4 == 0:
        raise PermissionError(f"Incorrect API key {api_key}, or {k}, at {server}")
    return scale * await low_share(completion)


def with_secrets(key, port):
    args = {"api_key": key, "server": f"https://user:{key}@127.0.0.1:{port}"}
    return {"reward": {"judged": {"fn": asks_a_server, "args": args}}, "args": {"k": f"other-{KEY}", "scale": 2}}


def test_secrets_are_never_stored_and_a_new_key_and_url_cost_no_group(project, train_until):
    project = changed(project, steps=3, rollout={"max_staleness": 2, "group_size": 8})
    run = train_until(1, project, agent=with_secrets(KEY, 1))
    train(project, agent=with_secrets(f"{KEY}-rotated", 2))
    assert "Incorrect API key" in notices(run)
    assert KEY.encode() not in stored_bytes(run)
    assert "scale = 2" in (run / "config.toml").read_text()
    assert "agent.reward.judged.args.api_key, agent.reward.judged.args.server" in notices(run)
    assert skerry.audit(run)["groups"]["dropped"] == {}


def test_secrets_are_withheld_wherever_a_config_can_hold_them():
    from skerry.config import credentials, loading

    agent = {"reward": "exact", "args": {"db": {"hosts": [KEY]}, "password": 12345678}}
    agent |= {"ray": "auto", "ray_options": {"runtime_env": {"env_vars": {"HF": KEY}}}}
    data = {"train": [{"path": "a/b", "agent": agent}], "eval": {"agent_tasks": {"path": "a/b", "agent": agent}}}
    engine = {"backend": "vllm", "args": ["--api-key", KEY, f"--hf-token={KEY}", "--max-num-batched-tokens", "64"]}
    config = loading.load({"model": "m", "agent": agent, "data": data, "engine": engine})
    stored = credentials.withhold(loading.plain(config))
    assert KEY not in json.dumps(stored)
    assert "12345678" not in json.dumps(stored)
    assert stored["engine"]["args"][-2:] == ["--max-num-batched-tokens", "64"]
    assert credentials.withhold(stored) == stored


def test_a_stored_config_never_passes_a_placeholder_for_a_value(project, tmp_path):
    (tmp_path / "reward.py").write_text("def score(completion, word):\n    return float(word in completion)")
    run = train(project, steps=1, agent={"reward": f"{tmp_path}/reward.py:score", "args": {"word": "a"}})
    with pytest.raises(skerry.UsageError, match=r"agent\.args\.word: a run's folder does not store"):
        skerry.train(run / "config.toml")
    assert cli.main(["train", str(run / "config.toml"), "--steps", "2", "--agent.args.word", "a"]) == 0
    assert events(run, "run_resumed")[0]["changes"] == {"steps": [1, 2]}


def test_a_model_is_known_by_its_content(project, tmp_path):
    first = shutil.copytree(project["model"], tmp_path / "a/checkpoints/step-000010")
    other = tiny.save(tmp_path / "b/checkpoints/step-000010", edit=lambda model: model.model.norm.weight.mul_(2))
    run = train(project, steps=1, model=str(first))
    with pytest.raises(skerry.UsageError, match="model has changed"):
        train(project, model=other)
    assert column(train(project, model=str(first.rename(tmp_path / "renamed"))), "step") == [1, 2]
    assert skerry.audit(run)["balanced"]


def test_a_finished_run_names_a_difference_and_exits_2(project, tmp_path, capsys):
    config = as_file(project, agent={"reward": f"{tmp_path}/rewards.py:low_share"})
    assert cli.main(["train", config]) == 0
    before = stored_bytes(project["output"])
    assert cli.main(["train", config, "--trainer.micro_batch_tokens", "99"]) == 0
    assert cli.main(["train", config, "--optimizer.lr", "0.5"]) == 2
    assert "optimizer.lr (0.001 to 0.5)" in capsys.readouterr().err
    assert cli.main(["train", config, "--steps", "1"]) == 2
    (tmp_path / "rewards.py").write_text("def low_share(completion):\n    return len(completion)")
    assert cli.main(["train", config]) == 2
    assert stored_bytes(project["output"]) == before


def test_a_finished_run_exports_and_evaluates_again_when_asked(project):
    run = train(project)
    exact = load_file(run / "model/model.safetensors")
    train(project, export_precision="bf16", data={"eval": project["data"]["train"]})
    rounded = load_file(run / "model/model.safetensors")
    assert {tensor.dtype for tensor in rounded.values()} == {torch.bfloat16}
    assert all(torch.equal(rounded[name], tensor.bfloat16()) for name, tensor in exact.items())
    assert [row["step"] for row in skerry.metrics(run) if "eval/test" in row] == [2]
    assert skerry.audit(run)["groups"]["started"] == 4


async def by_set_and_step(completions, prompts, trainer_state):
    peak = {"old": (1, 100), "new": (4, 10)}.get(prompts[0], (0, 0))
    return [await low_share(text) + peak[1] * (trainer_state.global_step == peak[0]) for text in completions]


def test_scores_of_different_sets_are_not_compared_and_each_keeps_its_best(project, tmp_path):
    project = changed(project, agent={"reward": by_set_and_step}, eval={"every": 1}, checkpoint={"keep": 1})
    run = train(project, steps=2, data={"eval": write_tasks(tmp_path / "test.jsonl", ["old"])})
    new = {"eval": write_tasks(tmp_path / "test.jsonl", ["new"])}
    assert saved(train(project, steps=5, data=new)) == [1, 4, 5]
    assert saved(train(project, steps=6, data=new)) == [1, 4, 6]
    assert "the content of data.eval" in notices(run)


async def fails_at_step_two(completions, prompts, answer, trainer_state):
    if prompts[0].startswith("Task"):
        return [await low_share(completion) for completion in completions]
    if trainer_state.global_step == 2 and answer[0]:
        raise ConnectionError("the grader is down")
    return [{0: -5, 1: -4, 2: -3, 3: -2, 4: -2.5}[trainer_state.global_step]]


def test_a_step_whose_grader_failed_is_not_kept_as_the_best(project, tmp_path):
    data = {"eval": write_tasks(tmp_path / "test.jsonl", "abcdefgh")}
    settings = {"agent": {"reward": fails_at_step_two}, "eval": {"every": 1}, "checkpoint": {"keep": 1}}
    train(project, steps=1, data=data, **settings)
    run = train(project, steps=4, data=data, **settings)
    assert column(run, "eval/test") == [-5, -4, -4.75, -2, -2.5]
    assert saved(run) == [3, 4]


async def checks_types(completion, day, blob, price):
    assert (type(day), type(blob), type(price)) == (datetime.date, bytes, decimal.Decimal)
    return await low_share(completion)


def test_rows_of_any_type_are_saved_and_keep_their_types_through_a_resume(project, train_until):
    odd = {"day": datetime.date(2020, 2, 29), "blob": b"\xff", "price": decimal.Decimal("4.00")}
    rows = [{"prompt": f"Task {index}", "answer": index} | odd for index in range(8)]
    project = changed(
        project, steps=4, data={"train": rows}, agent={"reward": checks_types}, rollout={"max_staleness": 2}
    )
    train_until(1, project)
    report = skerry.audit(train(project))
    assert report["episodes"] == {"started": 32, "trained": 32, "pending": 0, "dropped": {}}


def test_a_run_whose_gradient_is_never_finite_stops_with_the_cause(project, monkeypatch):
    forward = Policy.forward

    def overflowing(*args, **kwargs):
        scores = forward(*args, **kwargs)
        return scores._replace(logprobs=scores.logprobs * torch.nan)

    monkeypatch.setattr(Policy, "forward", overflowing)
    for steps, reached in ((1, 1), (9, 3)):
        with pytest.raises(skerry.RunError, match="gradient was never finite"):
            train(project, steps=steps)
        assert column(project["output"], "step")[-1] == reached
    assert not Path(project["output"], "model").exists()


def test_a_reply_may_have_1024_tokens_by_default_within_the_context(project, tmp_path):
    del project["rollout"]["max_new_tokens"]
    model = tiny.save(tmp_path / "model", vocab_size=4000)  # where the stop token is rare
    project = changed(project, steps=1, model=model, rollout={"groups_per_step": 1, "group_size": 2})
    assert column(train(project), "rollout/response_len/max") == [1024]
    run = train(project, output=str(tmp_path / "short"), rollout={"max_context_tokens": 300})
    longest = max(len(t["context"] + t["ids"]) for e in skerry.episodes(run, tokens=True) for t in e["turns"])
    assert longest == 300


def test_a_tool_that_quotes_its_key_shows_it_to_neither_the_model_nor_the_store():
    from skerry.agents.tool_functions import Tool

    def search(query: str, api_key: str, folder: str):
        raise PermissionError(f"{api_key} may not read {folder}")

    shown = Tool(search, {"api_key": KEY, "folder": "documents/public"}).use({"query": "?"})
    assert shown == "Error: PermissionError: <the argument api_key> may not read documents/public"


async def never_answers(completion):
    await asyncio.Event().wait()


@pytest.mark.parametrize("command", [skerry.check, skerry.evaluate])
def test_check_and_eval_fail_if_every_reward_times_out(project, command):
    agent = {"reward": never_answers, "timeout": 0.2}
    data = {"eval": project["data"]["train"]}
    with pytest.raises(skerry.RunError, match=r"ran past agent\.timeout"):
        command(changed(project, agent=agent, data=data, eval={"max_tasks": 1}, debug=False))


def test_the_overlong_penalty_leads_up_to_the_end_of_the_models_context(project, tmp_path):
    model = tiny.save(tmp_path / "short", max_position_embeddings=40)
    run = train(project, steps=1, model=model, rollout={"max_new_tokens": 1024}, algorithm={"overlong_tokens": 4})
    assert {e["parts"]["length_penalty"] for e in skerry.episodes(run) if e["truncated"]} == {-1}
