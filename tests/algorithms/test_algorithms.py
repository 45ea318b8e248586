"""Whole runs with each method."""

import statistics
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file
from whole_runs import as_file, changed, column, low_share, train, weights

import skerry
from skerry import cli

EXAMPLES = Path(__file__).parents[2] / "examples/algorithms"
REWARD = "rollout/episode_raw_reward"
OWN = """
def winners(rewards):
    return [float(reward == max(rewards)) for reward in rewards]

def each_token(episodes):
    return [[1.0 if token < 128 else -1.0 for turn in episode.turns for token in turn.ids] for episode in episodes]

def pull(logprobs, advantages):
    return -advantages * logprobs

def dr_grpo(rewards):
    return [reward - sum(rewards) / len(rewards) for reward in rewards]

def short(rewards):
    return rewards[1:]

def endless(rewards):
    return [float("inf")] * len(rewards)

def summed(logprobs):
    return logprobs.sum()

def raises(logprobs):
    return 1 / 0

def misspelt(log_probs):
    return log_probs
"""


@pytest.fixture
def project(project, tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)
    return changed(project, agent={"reward": low_share}, debug=True)


@pytest.mark.parametrize(
    "changes",
    [
        *({"algorithm": {"estimator": name}} for name in ("grpo", "dr_grpo", "rloo", "reinforce_baseline")),
        {
            "algorithm": {"estimator": "reinforce", "kl_reward_coef": 0.001},
            "rollout": {"group_size": 1, "groups_per_step": 32},
        },
        {"algorithm": {"estimator": "gae", "gae_lambda": 0.95}, "critic": {"lr": 1e-4, "warmup_steps": 3}},
        *({"algorithm": {"loss": name, "updates_per_step": 2}} for name in ("ppo", "gspo", "cispo")),
        {"algorithm": {"estimator": "own.py:winners", "loss": "own.py:pull"}},
        {"algorithm": {"estimator": "own.py:each_token"}},
        {"lora": {"rank": 8}},
    ],
    ids=lambda changes: str(next(iter(changes.values()))),
)
def test_each_estimator_and_loss_raises_the_reward(project, changes):
    project = changed(project, steps=24, optimizer={"lr": 1e-2}, rollout={"group_size": 8, "groups_per_step": 4})
    rewards = column(train(project, **changes), REWARD)
    assert statistics.fmean(rewards[-3:]) > rewards[0] + (0.1 if "lora" in changes else 0.25)


def prefers_low_bytes(model):
    model.lm_head.bias[:128] += 3


def test_distillation_needs_no_reward_but_lowers_the_kl_and_raises_what_the_teacher_is_good_at(project, tmp_path):
    teacher = tiny.save(tmp_path / "teacher", "phi", edit=prefers_low_bytes, initializer_range=0.01)
    project = changed(project, steps=24, optimizer={"lr": 1e-2}, rollout={"group_size": 1, "groups_per_step": 32})
    project = changed(project, algorithm={"estimator": "distill", "teacher": teacher})
    run, unscored = train(project), skerry.train(project | {"agent": {}, "output": str(tmp_path / "unscored")})
    gaps, rewards = column(run, "train/teacher_kl"), column(run, REWARD)
    assert gaps[-1] < gaps[0] / 2
    assert rewards[-1] > rewards[0] + 0.25
    assert weights(unscored) == weights(run)
    assert not column(unscored, REWARD)
    assert skerry.audit(unscored)["episodes"]["trained"] == 24 * 32


def test_the_critic_warms_up_alone_and_learns_the_value(project, device):
    project = changed(project, device=device, steps=13, algorithm={"estimator": "gae"}, checkpoint={"every": 12})
    run = train(project, critic={"lr": 5e-5, "warmup_steps": 12}, optimizer={"warmup_steps": 2})
    untouched = load_file(run / "checkpoints/step-000012/model.safetensors")
    torch.testing.assert_close(untouched, load_file(Path(project["model"], "model.safetensors")), rtol=0, atol=0)
    assert column(run, "train/lr") == [0] * 12 + [5e-4]
    losses, values = column(run, "train/critic/loss"), column(run, "train/critic/value")
    assert statistics.fmean(losses[4:]) < losses[0] / 2
    assert (values[0], values[-1]) == (0, pytest.approx(0.5, abs=0.2))


def test_a_critic_may_be_another_model_that_shares_no_prefixes(project, model_of):
    run = train(project, algorithm={"estimator": "gae"}, critic={"model": model_of("bloom")})
    assert column(run, "train/critic/value")[1] > 0


@pytest.mark.parametrize("lora", [{}, {"rank": 4}], ids=["full", "lora"])
def test_a_resume_restores_policy_critic_reference_and_both_schedules(project, tmp_path, lora):
    algorithm = {"estimator": "gae", "kl_reward_coef": 0.1, "updates_per_step": 2, "epochs_per_step": 2}
    project = changed(project, steps=6, algorithm=algorithm, lora=lora, critic={"lr": 1e-4, "warmup_steps": 1})
    project = changed(project, optimizer={"schedule": "cosine"}, checkpoint={"every": 3})
    run = train(project)
    rows, unbroken = skerry.metrics(run), weights(run)
    (run / "checkpoints/step-000006/trainer-00000-00000.safetensors").unlink()
    (run / "events.jsonl").write_text("".join((run / "events.jsonl").read_text().splitlines(True)[:-1]))
    train(project)
    assert "run_resumed" in (run / "events.jsonl").read_text()
    for before, after in zip(rows, skerry.metrics(run), strict=True):
        assert all(after[name] == before[name] for name in before if name.startswith("train/"))
    assert column(run, "train/kl")[-1] > 0
    assert weights(run) == unbroken


def test_length_penalties_lower_the_reward_but_not_success_or_evaluation(project):
    project = changed(project, steps=1, data={"eval": project["data"]["train"]}, agent={"reward": lambda: 1.0})
    algorithm = {"length_penalty": 0.01, "overlong_tokens": 4, "overlong_penalty": 0.5}
    run = train(project, algorithm=algorithm, rollout={"stop_ids": list(range(30)), "group_size": 128})
    found = {episode["action_tokens"]: episode["reward"] for episode in skerry.episodes(run)}
    soft = {5: 0.125, 6: 0.25, 7: 0.375, 8: 0.5}
    assert found == pytest.approx({tokens: 1 - 0.01 * tokens - soft.get(tokens, 0) for tokens in range(1, 9)})
    assert (column(run, "passrate/pass@1"), column(run, "eval/test")) == ([1], [1, 1])
    assert column(run, "rollout/reward/length_penalty") == pytest.approx([column(run, REWARD)[0] - 1])


def test_a_step_whose_episodes_are_all_masked_changes_nothing(project):
    run = train(project, steps=1, algorithm={"estimator": "gae", "mask_truncated": True}, rollout={"max_new_tokens": 1})
    assert column(run, "rollout/truncated_ratio") == [1]
    assert column(run, "train/computed_tokens") == column(run, "train/critic/computed_tokens") == [0]


def test_an_own_estimator_trains_as_the_built_in_one_that_it_spells_out(project, tmp_path):
    own = train(project, algorithm={"estimator": "own.py:dr_grpo"})
    built_in = train(project, algorithm={"estimator": "dr_grpo"}, output=str(tmp_path / "built-in"))
    assert column(own, "train/grad_norm") == pytest.approx(column(built_in, "train/grad_norm"), rel=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ({"estimator": "own.py:short"}, "3 results for 4 episodes"),
        ({"estimator": "own.py:endless"}, "one finite number"),
        ({"loss": "own.py:summed"}, "an entry for each token"),
        ({"loss": "own.py:raises"}, r'(?s)algorithm.loss failed.*own.py", line \d+, in raises.*ZeroDivisionError'),
    ],
)
def test_an_own_function_that_fails_stops_the_run_with_the_cause(project, algorithm, message):
    with pytest.raises(skerry.RunError, match=message):
        train(project, algorithm=algorithm)


@pytest.mark.parametrize("family", ["qwen2_moe", "qwen3_next", "gpt_oss"])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_mixture_of_experts_trains_with_or_without_its_router(project, model_of, family, frozen):
    run = train(project, model=model_of(family), trainer={"freeze_router": frozen})
    before, after = (dict(tiny.plain(folder).named_parameters()) for folder in (model_of(family), run / "model"))
    same = {name for name in before if torch.equal(before[name], after[name])}
    routing = {name for name in before if ".mlp.gate." in name or ".router." in name}
    assert routing
    assert same == (routing if frozen else set())
    assert max(column(run, "train/train_rollout_logprob_abs_diff")) < 1e-4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--algorithm.estimator rloo --rollout.group_size 1", '"rloo" compares a group\'s episodes'),
        ("--rollout.min_group_size 1", "at least 2"),
        ("--algorithm.estimator gae --rollout.group_size 1 --rollout.dynamic_sampling true", "every group would be"),
        ("--algorithm.estimator dr-grpo", 'Did you mean "dr_grpo"?'),
        ("--algorithm.loss own.py:pul", 'Did you mean "pull"?'),
        ("--algorithm.loss own.py:misspelt", 'Did you mean "logprobs"?'),
        ("--algorithm.kl_loss_coef 0.1 --algorithm.kl_estimator k1", "expected gradient of zero"),
        ("--algorithm.kl_reward_coef 0.1", "set kl_loss_coef"),
        ("--algorithm.gamma 0.9", "do not discount"),
        ("--algorithm.loss cispo --algorithm.dual_clip 3", "dual_clip needs"),
        ("--algorithm.correction_bounds [2,3]", "must bracket 1"),
        ("--algorithm.overlong_tokens 9", "above the token limit"),
        ("--algorithm.estimator distill", "needs algorithm.teacher"),
        ("--algorithm.teacher nobody/nothing", 'algorithm.teacher = "nobody/nothing": cannot load'),
        ("--algorithm.teacher other", "its vocabulary differs from the model's"),
        ("--algorithm.teacher short", "Set rollout.max_context_tokens"),
        ("--algorithm.estimator gae --critic.model other", 'critic.model = "'),
        ("--critic.lr 0.1", 'needs algorithm.estimator = "gae"'),
        ("--algorithm.estimator gae --critic.warmup_steps 2", "never be trained"),
        ("--lora.alpha 8", "give lora.rank"),
    ],
)
def test_what_makes_no_sense_is_refused_with_the_reason_before_a_model_loads(
    project, flags, message, capsys, monkeypatch
):
    tiny.tokenizer(merges=[("a", "b")]).save_pretrained(tiny.save("other"))
    tiny.save("short", max_position_embeddings=64)
    monkeypatch.setattr("skerry.models.loading.load_model", lambda _: pytest.fail("the model was loaded"))
    assert cli.main(["train", as_file(project, agent={"reward": "exact"}), *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.toml")))
def test_each_example_runs_on_a_tiny_model(project, name, model_of):
    flags = {"model": project["model"], "output": "run", "steps": 3, "eval.max_tasks": 2, "debug": "true"}
    flags |= {"agent.reward": "rewards.py:low_share", "checkpoint.every": 0}
    flags |= {"algorithm.teacher": model_of("qwen3")} if name == "distill" else {}
    command = ["sft" if name == "sft" else "train", str(EXAMPLES / f"{name}.toml")]
    assert cli.main([*command, *(f"--{key}={value}" for key, value in flags.items())]) == 0
    assert column("run", "train/grad_norm")[-1] > 0
