"""Whole runs with agents, on tiny models."""

import json
import socket
from pathlib import Path

import pytest
import reference
import tiny
from puppet import user
from reference import build_batch
from templates import HERMES, TINY_TOOLS
from whole_runs import as_file, changed, column, train

import skerry
from skerry import cli
from skerry.records import Feedback

GAP = "train/train_rollout_logprob_abs_diff"
EXAMPLES = Path(__file__).parents[2] / "examples"


def steer(logits, generations):
    """A random model never calls a tool, so its tokens are chosen for it. Their log-probs are its own."""
    for row, generation in zip(logits.log_softmax(-1), generations, strict=True):
        answered = b"tool\n42" in bytes(token for token in generation.request.context if token < 256)
        text = f"42, sure {generation.request.seed % 10}" if answered else "Hm.\n" + HERMES % ("double", '{"a":21}')
        token = [*text.encode(), tiny.EOS][len(generation.logprobs)]
        yield token, row[token].item()


def test_real_sdks_and_an_agent_framework_train_through_the_gateway_streaming_and_not(
    project, tmp_path, monkeypatch, request
):
    monkeypatch.setattr("skerry.engines.embedded.scheduler.sample", steer)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    proxy = socket.socket()
    request.addfinalizer(proxy.close)
    proxy.bind(("127.0.0.1", 0))  # it refuses every connection, so the clients must not use it
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
    monkeypatch.setenv("no_proxy", "elsewhere.test")
    clients = ("on_chat", "on_responses", "on_messages", "on_agents_sdk")
    rows = [{"client": client, "stream": stream} for client in clients for stream in (False, True)]
    Path(project["data"]["train"]).write_text("".join(json.dumps(row) + "\n" for row in rows))
    project |= {"agent": {"run": f"{Path(__file__).parents[1] / 'support/sdk_agents.py'}:solve"}, "steps": 1}
    model = tiny.save(tmp_path / "model", template=TINY_TOOLS)
    run = train(project, model=model, rollout={"groups_per_step": 8, "max_new_tokens": 100})
    assert skerry.audit(run)["episodes"] == {"started": 32, "trained": 32, "pending": 0, "dropped": {}}
    (row,) = skerry.metrics(run)
    assert (row["rollout/turns"], row["rollout/num_training_samples"], row["rollout/zero_std_ratio"]) == (2, 32, 0)
    assert row[GAP] < 1e-4 < row["train/grad_norm"]
    plain = tiny.plain(model)
    for episode in skerry.episodes(run, tokens=True):
        assert (episode["info"]["text"], episode["parts"]["tokens"]) == (episode["messages"][-1]["content"], 11)
        for turn in episode["turns"]:
            assert turn["logprobs"] == pytest.approx(
                tiny.plain_logprobs(plain, turn["context"], turn["ids"]).tolist(), abs=1e-4
            )


@pytest.mark.parametrize("example", ["calculator", "game", "compaction", "subprocess", "shapes"])
def test_each_example_runs(example, tmp_path, model_of):
    flags = {"model": model_of("idefics3" if example == "shapes" else "llama"), "output": tmp_path, "steps": 1}
    flags |= {"precision": "fp32", "rollout.groups_per_step": 1, "rollout.group_size": 2, "eval.max_tasks": 2}
    assert cli.main(["train", str(EXAMPLES / example / "config.toml"), *(f"--{k}={v}" for k, v in flags.items())]) == 0
    assert skerry.audit(tmp_path)["episodes"] == {"started": 2, "trained": 2, "pending": 0, "dropped": {}}
    row = skerry.metrics(tmp_path)[-1]
    assert row["rollout/turns"] >= {"compaction": 14, "subprocess": 2}.get(example, 1)
    assert (row["rollout/num_training_samples"] > 2) == (example == "compaction")


class Echo:
    def reset(self, seed):
        self.turn = 0
        return f"Start {seed}"

    def step(self, action):
        self.turn += 1
        return Feedback("And then? " * 3, sum(map(ord, action)) % 7, done=self.turn == 20)


@pytest.mark.parametrize("max_staleness", [0, 1])
def test_twenty_turns_of_random_tokens_are_one_sample_and_cost_their_distinct_tokens(project, max_staleness):
    del project["data"]
    run = train(
        project | {"agent": {"env": Echo}}, debug=True, rollout={"max_staleness": max_staleness, "groups_per_step": 1}
    )
    episodes = list(skerry.episodes(run, step=1, tokens=True))
    distinct = sum(len(episode["turns"][-1]["context"]) + 8 for episode in episodes)
    report = next(
        json.loads(line) for line in (run / "events.jsonl").read_text().splitlines() if "step_trained" in line
    )["report"]
    assert column(run, "rollout/num_training_samples") == [4, 4]
    assert report["packed_tokens"] < distinct
    assert column(run, GAP)[0] < 1e-4
    assert len({episode["messages"][0]["content"] for episode in skerry.episodes(run)}) == 2


def test_branches_that_rewrite_history_still_share_their_prefixes_in_training(model_of):
    turns = [reference.turn([*[1, 2, 3] * 10 * n, 4], [5, 6]) for n in range(1, 21)]
    groups = [reference.group((1, turns), (0, [reference.turn([9], [9])]))]
    report = reference.trainer(model_of("llama")).step(build_batch(groups), 0.0)
    assert (report.packed_tokens, report.token_sums["tokens"]) == (600 + 20 * 2 + 1, 41)


def test_each_source_can_have_its_own_agent(project):
    sources = [project["data"]["train"], {"path": project["data"]["train"], "agent": {"env": Echo, "max_turns": 2}}]
    run = train(project, steps=1, debug=True, data={"train": sources}, rollout={"groups_per_step": 16, "group_size": 2})
    assert column(run, "rollout/turns") == [1.5]
    assert {tuple(episode["parts"]) for episode in skerry.episodes(run)} == {("low_share",), ("env",)}


def test_reasoning_gym_is_a_source_with_its_own_scorer_and_held_out_tasks(project):
    from skerry.agents.graders import reasoning_gym

    source = {"path": "reasoning_gym:leg_counting", "args": {"size": 4}}
    run = train(project, steps=1, data={"train": source, "eval": source}, agent={"reward": "reasoning_gym"}, debug=True)
    trained, held_out = ([e["task"] for e in skerry.episodes(run, eval=is_eval)] for is_eval in (False, True))
    assert not {task["prompt"] for task in trained} & {task["prompt"] for task in held_out}
    task = trained[0]
    assert [reasoning_gym(text, task, task["gym"]) for text in (f"So <answer>{task['answer']}</answer>", "none")] == [
        1,
        0,
    ]


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        ({"tools": "agents.py:tool", "reward": "exact"}, "ignores tools. Set chat_template"),
        ({"tools": "agents.py:tool"}, "agent.reward is required"),
        ({"tools": "agents.py:tool", "env": "agents.py:Game"}, "only one of tools, env and run"),
        ({"env": "agents.py:tool"}, "must be a class with a method reset"),
        ({"env": "agents.py:Game"}, 'takes "level", but there is no such column'),
        ({"run": "agents.py:solve"}, 'has no function "solve"'),
        ({"run": "agents.py:tool", "observations": "inline"}, "needs rollout.stop"),
    ],
)
def test_a_wrong_agent_is_refused_before_the_model_loads(project, tmp_path, agent, message, capsys, monkeypatch):
    (tmp_path / "agents.py").write_text(
        "def tool(): ...\nclass Game:\n  def reset(self, level): ...\n  def step(self): ..."
    )
    monkeypatch.setattr("skerry.models.loading.load_model", lambda _: pytest.fail("the model was loaded"))
    assert cli.main(["train", "--debug", as_file(project | {"agent": agent})]) == 2
    assert message in capsys.readouterr().err


def test_an_environments_traceback_reaches_the_user_when_every_episode_fails(project):
    class Broken:
        def reset(self):
            return [user("Hi")][0]["content"]

        def step(self, action):
            return "observation", 1.0, True

    with pytest.raises(skerry.RunError, match=r"step must return a skerry\.Feedback"):
        train(changed(project, agent={"env": Broken}), debug=True)
