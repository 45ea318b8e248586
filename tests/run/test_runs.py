"""Whole runs on tiny models."""

import asyncio
import gc
import json
import os
import signal
import statistics
from pathlib import Path

import psutil
import pytest
import tiny
import torch
import transformers
from whole_runs import as_file, changed, column, events, low_share, notices, train, weights, write_tasks

import skerry
from skerry import cli

GAP = "train/train_rollout_logprob_abs_diff"


def workers():
    return [child for child in psutil.Process().children() if "skerry.workers.worker" in child.cmdline()]


def turns(run):
    return [turn for episode in skerry.episodes(run, tokens=True) for turn in episode["turns"]]


@pytest.mark.parametrize("max_staleness", [0, 2])
def test_a_tiny_model_learns_and_the_export_has_learnt_it(project, device, max_staleness):
    project = changed(project, device=device, data={"eval": project["data"]["train"]}, eval={"group_size": 4})
    rollout = {"group_size": 8, "max_staleness": max_staleness}
    run = train(project, steps=30, optimizer={"lr": 1e-2}, rollout=rollout, agent={"reward": low_share}, debug=True)
    before, after = column(run, "eval/test")
    assert before < 0.6 < 0.85 < after
    assert skerry.evaluate(changed(project, model=str(run / "model")))["eval/test"] == after


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "qwen2_moe", "qwen3_next"])
def test_sampler_and_trainer_agree_after_every_update(project, family, model_of, device):
    run = train(project, model=model_of(family), device=device, steps=3, rollout={"temperature": 0.7})
    assert max(column(run, GAP)) < 1e-4
    assert min(column(run, "train/grad_norm")) > 0
    assert ("shares no prefixes" in notices(run)) == (family in tiny.UNSHARED)


def test_tied_embeddings_stay_tied_through_step_sync_save_and_load(project):
    run = train(project, steps=1)
    exported = tiny.plain(run / "model")
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    assert not torch.equal(exported.lm_head.weight, tiny.plain(project["model"]).lm_head.weight)
    train(project, steps=2)
    for episode in skerry.episodes(run, step=2, tokens=True):
        (turn,) = episode["turns"]
        expected = tiny.plain_logprobs(exported, turn["context"], turn["ids"])
        assert turn["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


def test_only_the_stop_ids_of_the_generation_config_are_used(project, tmp_path):
    plain = turns(train(project, steps=1, rollout={"stop_ids": list(range(40))}))
    folder = tiny.save(tmp_path / "opinionated")
    opinions = {"top_k": 1, "repetition_penalty": 5.0, "temperature": 0.1, "eos_token_id": list(range(40))}
    Path(folder, "generation_config.json").write_text(json.dumps(opinions))
    run = train(project, steps=1, model=folder, output=str(tmp_path / "second"))
    assert turns(run) == plain
    assert {turn["finish"] for turn in plain} == {"stop", "length"}
    exported = opinions | {"eos_token_id": [*range(40), tiny.EOS]}  # the template's own ended replies too
    assert json.loads((run / "model/generation_config.json").read_text()).items() >= exported.items()


@pytest.mark.parametrize(
    ("template", "prompt"),
    [(tiny.CHATML, "Hi"), (tiny.CHATML, [{"role": "user", "content": "Hi"}]), (None, "Hi"), (None, "<|bos|>Hi")],
    ids=["text as a chat", "chat", "raw text", "raw text with its own BOS"],
)
def test_a_prompt_has_exactly_one_bos(project, tmp_path, template, prompt):
    write_tasks(project["data"]["train"], [prompt])
    context = turns(train(project, steps=1, model=tiny.save(tmp_path / "model", template=template)))[0]["context"]
    assert (context[0], context.count(tiny.BOS)) == (tiny.BOS, 1)


def test_a_sampled_id_that_the_tokenizer_lacks_crashes_nothing(project, tmp_path):
    run = train(project, model=tiny.save(tmp_path / "wide", vocab_size=600), rollout={"stop": ["never"]})
    assert max(token for turn in turns(run) for token in turn["ids"]) >= len(tiny.tokenizer())
    assert skerry.audit(run)["episodes"] == {"started": 16, "trained": 16, "pending": 0, "dropped": {}}


def test_a_prompt_that_fits_only_without_its_template_is_dropped_and_counted(project):
    write_tasks(project["data"]["train"], ["x" * 30, "a", "b"])
    run = train(project, steps=1, data={"shuffle": False}, rollout={"max_context_tokens": 40})
    assert column(run, "rollout/dropped/prompt_too_long") == [1]
    assert skerry.audit(run)["episodes"]["dropped"] == {"prompt_too_long": 4}


def test_failed_episodes_stay_in_an_evaluations_denominator(project, tmp_path, capsys):
    (tmp_path / "judge.py").write_text("def judge(answer):\n    return 1 / (answer >= 2) * (answer >= 6)")
    data = {"eval": write_tasks(tmp_path / "test.jsonl", "abcdefghij")}
    assert cli.main(["eval", as_file(project, data=data, agent={"reward": "judge.py:judge"})]) == 0
    output, errors = capsys.readouterr()
    assert (
        json.loads(output).items() >= {"eval/test": 0.4, "eval/test-pass@1": 0.4, "eval/test-error_ratio": 0.2}.items()
    )
    assert "ZeroDivisionError" in errors
    assert not Path(project["output"]).exists()


def test_evaluations_have_their_own_sampling_and_see_one_version_in_an_asynchronous_run(project):
    sets = {"first": project["data"]["train"], "second": project["data"]["train"]}
    settings = {"every": 2, "max_tasks": 3, "max_new_tokens": 3, "group_size": 2, "top_k": 1}
    run = train(project, steps=5, data={"eval": sets}, eval=settings, rollout={"max_staleness": 1})
    assert [row["step"] for row in skerry.metrics(run) if "eval/second" in row] == [0, 2, 4, 5]
    evaluated = list(skerry.episodes(run, eval=True, tokens=True))
    assert len(evaluated) == 4 * 2 * 3 * 2
    for episode in evaluated:
        (turn,) = episode["turns"]
        assert (set(turn["versions"]), set(turn["logprobs"]), len(turn["ids"])) == ({episode["step"]}, {0}, 3)


def test_the_export_renders_chats_as_the_run_did_and_can_be_bf16(project, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ greeting }}{% for m in messages %}[{{ m.content }}]{% endfor %}")
    template = {"chat_template": str(tmp_path / "chat.jinja"), "chat_template_kwargs": {"greeting": "Hi"}}
    run = train(project, steps=1, export_precision="bf16", data={"system": "S", "shuffle": False}, **template)
    tokenizer, messages = (
        transformers.AutoTokenizer.from_pretrained(run / "model"),
        next(skerry.episodes(run))["messages"],
    )
    assert tokenizer.apply_chat_template(messages[:-1], tokenize=False) == "Hi[S][Task 0]"
    assert tokenizer.decode(turns(run)[0]["context"]) == "Hi[S][Task 0]"
    assert transformers.AutoModelForCausalLM.from_pretrained(run / "model").dtype == torch.bfloat16


def test_the_reports_agree_with_each_other(project, capsys):
    assert cli.main(["train", as_file(project), "--rollout.group_size", "3"]) == 0
    assert "step 2" in capsys.readouterr().err

    def printed(*arguments):
        assert cli.main([*arguments, project["output"]]) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    for row in printed("metrics"):
        rewards = [episode["reward"] for episode in printed("episodes", "--step", str(row["step"]))]
        assert (len(rewards), statistics.fmean(rewards)) == (6, row["rollout/episode_raw_reward"])
    assert printed("episodes")[0].keys() >= {"step", "group", "task", "messages", "reward", "drop_reason"}
    assert printed("audit")[0]["groups"] == {"started": 4, "trained": 4, "pending": 0, "dropped": {}}
    with Path(project["output"], "events.jsonl").open("a") as event_log:
        event_log.write('{"event": "group_dropped", "group": "0.0", "reason": "stale"}\n')
    assert cli.main(["audit", project["output"]]) == 1


def test_a_run_starts_inside_a_running_event_loop_with_a_local_function_as_in_a_notebook(project):
    bonus = 0.5

    async def cell():
        return train(project, steps=1, agent={"reward": lambda answer: answer + bonus})

    assert {e["reward"] - e["task"]["answer"] for e in skerry.episodes(asyncio.run(cell()))} == {bonus}
    assert not workers()


def test_a_users_program_keeps_its_garbage_collector(project):
    train(project, steps=1)
    assert (gc.isenabled(), gc.get_freeze_count()) == (True, 0)


def test_a_replay_ends_with_the_same_weights_and_needs_no_data_or_reward(project, tmp_path):
    run = train(project, steps=3, rollout={"max_staleness": 1})
    bare = {key: project[key] for key in ("model", "device", "precision", "optimizer")}
    again = train(bare, replay=str(run), output=str(tmp_path / "again"))
    assert weights(again) == weights(run)
    assert column(again, "train/loss") == column(run, "train/loss")


def test_a_partitioned_engine_samples_what_a_colocated_one_does(project, tmp_path, device):
    apart = train(project, device=device, engine={"placement": "partitioned"}, output=str(tmp_path / "apart"))
    assert [turn["ids"] for turn in turns(apart)] == [turn["ids"] for turn in turns(train(project, device=device))]
    assert max(column(apart, GAP)) < 1e-4
    assert {event["execution_mode"] for event in events(apart, "rl_rollout_carry_over")} == {"partitioned-serial"}


def test_a_killed_engine_ends_the_run_with_its_cause_and_its_steps_are_saved(project):
    async def saboteur(completions, trainer_state):
        for child in workers() if trainer_state.global_step >= 2 else ():
            os.kill(child.pid, signal.SIGKILL)
        return [await low_share(completion) for completion in completions]

    with pytest.raises(skerry.RunError, match="The engine failed: its process was killed by SIGKILL"):
        train(
            project,
            steps=9,
            engine={"placement": "partitioned"},
            rollout={"max_staleness": 1},
            agent={"reward": saboteur},
            debug=True,
        )
    assert events(project["output"], "checkpoint_saved")[-1]["step"] == column(project["output"], "step")[-1] >= 2
    assert skerry.audit(project["output"])["balanced"]


def test_text_from_rewards_cannot_steer_the_terminal(project, capsys):
    (Path(project["output"]).parent / "loud.py").write_text("def loud(): raise ValueError('\\x1b[2J [bold]')")
    assert cli.main(["train", as_file(project, agent={"reward": "loud.py:loud"})]) == 1
    errors = capsys.readouterr().err
    assert "\x1b" not in errors
    assert r"ValueError: \x1b[2J [bold]" in errors
