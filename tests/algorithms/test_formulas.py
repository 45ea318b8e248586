"""Every estimator, loss, aggregation, KL form and correction against the plain formulas, and against TRL."""

import dataclasses
import random

import plain_step
import pytest
import reference
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from plain_step import nudge
from reference import build_batch, gradient_of, group, random_groups, relative_error, turn

from skerry.algorithms.algorithm import Algorithm
from skerry.config import AlgorithmConfig

pytestmark = pytest.mark.usefixtures("short_prefixes")

TEMPERATURE = 0.8
BOUNDS = {"clip_ratio": [0.97, 1.04], "correction_bounds": [0.9, 1.15]}  # narrow, so that many tokens meet them


def recorded(optimizer, model):
    """Each update's gradient goes into the list, and a fixed nudge takes the update's place."""
    gradients = []

    def update(_):
        gradients.append(gradient_of(model))
        nudge(model, len(gradients))
        optimizer._gradient.zero_()
        return 1.0

    optimizer.step = update
    return gradients


def lifelike(groups, model, seed):
    """With a sampler that is near the model, rewards for turns, truncated episodes, and failed ones in some groups."""
    rng = random.Random(seed)
    for each in groups:
        for episode in each.episodes:
            logprobs = iter(plain_step.outputs(model, episode, TEMPERATURE)[0])
            episode.turns = [
                dataclasses.replace(t, logprobs=[next(logprobs).item() + rng.gauss(0, 0.15) for _ in t.ids])
                for t in episode.turns
            ]
            episode.turn_rewards = [rng.gauss(0, 1) for _ in episode.turns[: rng.randint(0, 3)]]
            episode.limited = rng.random() < 0.25
        for episode in each.episodes[2:3]:
            episode.drop_reason, episode.reward = "reward_error", None
    return groups


def assert_step_is_plain(folder, teacher, algorithm, seed, budget, device="cpu"):
    trainer = reference.trainer(folder, TEMPERATURE, device, algorithm=algorithm, micro_batch_tokens=budget)
    models = {name: tiny.plain(folder) for name in ("policy", "reference", "critic")} | {"teacher": tiny.plain(teacher)}
    models["critic"].head = torch.nn.Linear(32, 1)
    for parameter in models["critic"].head.parameters():
        torch.nn.init.zeros_(parameter)
    critic = trainer.models.critic
    for model in filter(None, (trainer.policy.model, models["policy"], critic, models["critic"])):
        for earlier in range(-4, 0):
            nudge(model, 1000 + earlier)
    groups = lifelike(random_groups(seed, longest=5), models["policy"], seed)
    found = recorded(trainer.optimizers["policy"], trainer.policy.model)
    critic_found = recorded(trainer.optimizers["critic"], critic) if critic else []
    report = trainer.step(build_batch(groups, **algorithm), 0.0)
    policy, values = plain_step.step(groups, AlgorithmConfig(**algorithm), TEMPERATURE, **models)
    critic_found = [{name.removeprefix("body.model."): g for name, g in each.items()} for each in critic_found]
    for losses, gradients, expected in (
        (report.losses, found, policy),
        (report.critic.losses if report.critic else [], critic_found, values),
    ):
        assert losses == pytest.approx([loss for loss, _ in expected], rel=1e-4, abs=1e-5)
        for actual, (_, gradient) in zip(gradients, expected, strict=True):
            if any(part.any() for part in gradient.values()):
                assert relative_error(actual, gradient) < 1e-4
            else:
                assert not any(part.any() for part in actual.values())
    return report


ALONE = [
    *({"estimator": name} for name in ("grpo", "dr_grpo", "rloo", "reinforce_baseline")),
    {"estimator": "reinforce", "gamma": 0.9, "kl_reward_coef": 0.5},
    {"estimator": "gae", "gamma": 0.9, "gae_lambda": 0.8, "kl_reward_coef": 0.5, "kl_estimator": "k3"},
    {"estimator": "distill", "teacher": True},
    {"teacher": True, "distill_coef": 0.3},
    *({"loss": "gspo", "clip_ratio": [0.997, 1.004], "correction": level} for level in ("off", "token")),
    {"loss": "cispo"},
    {"dual_clip": 1.02},
    *({"aggregation": name, "mask_truncated": True} for name in ("token", "episode", "constant")),
    *({"kl_loss_coef": 0.5, "kl_estimator": name} for name in ("k2", "k3")),
    {"entropy_coef": 0.5},
    {"correction": "off"},
    *(
        {"correction": level, "correction_mode": mode}
        for level in ("token", "sequence", "geometric")
        for mode in ("truncate", "clip", "mask")
    ),
]


@pytest.mark.parametrize("algorithm", ALONE, ids=lambda algorithm: " ".join(map(str, algorithm.values())))
def test_each_formula_is_the_plain_one_when_episodes_span_micro_batches(algorithm, model_of, device):
    algorithm = (
        BOUNDS | algorithm | {"epochs_per_step": 2} | ({"teacher": model_of("bloom")} if "teacher" in algorithm else {})
    )
    report = assert_step_is_plain(model_of("llama"), model_of("bloom"), algorithm, 3, 16, device)
    assert report.token_sums["pg_clipfrac"] > 0


def random_algorithm(rng):
    def maybe(**choices):
        return {name: value for name, values in choices.items() if (value := rng.choice([None, *values]))}

    chosen = maybe(
        estimator=["dr_grpo", "rloo", "reinforce_baseline", "reinforce", "gae", "distill"],
        loss=["gspo", "cispo"],
        aggregation=["episode", "constant"],
        correction=["sequence", "geometric", "off"],
        correction_mode=["clip", "mask"],
        updates_per_step=[2, 3],
        epochs_per_step=[2],
        kl_loss_coef=[0.3],
        kl_estimator=["k2"],
        entropy_coef=[0.2],
        mask_truncated=[True],
        teacher=[True],
    )
    estimator = chosen.get("estimator")
    chosen |= {"teacher": True} if estimator == "distill" else maybe(whiten=[True])
    chosen |= maybe(gamma=[0.7], kl_reward_coef=[0.4]) if estimator in ("reinforce", "gae") else {}
    chosen |= maybe(gae_lambda=[0.6]) if estimator == "gae" else {}
    return BOUNDS | chosen | (maybe(dual_clip=[1.02]) if chosen.get("loss") != "cispo" else {})


@settings(max_examples=50)
@given(st.sampled_from(["llama", "gemma2"]), st.integers(0, 10**6), st.integers(1, 120))
def test_any_combination_is_the_plain_one_for_any_split(model_of, family, seed, budget):
    algorithm = random_algorithm(random.Random(f"{seed} {budget}"))
    algorithm = algorithm | ({"teacher": model_of("qwen3")} if "teacher" in algorithm else {})
    assert_step_is_plain(model_of(family), model_of("qwen3"), algorithm, seed, budget)


@pytest.mark.parametrize("estimator", ["gae", "reinforce"])
def test_50_tool_tokens_between_two_actions_change_no_advantage(estimator):
    discounts = {"gamma": 0.9} | ({"gae_lambda": 0.8} if estimator == "gae" else {})
    algorithm, values = Algorithm(AlgorithmConfig(estimator=estimator, whiten=False, **discounts)), [0.1, 0.4, 0.3]

    def advantages(tool_tokens):
        played = group((3.0, [turn([1], [2, 3]), turn([1, 2, 3] + [9] * tool_tokens, [4])]))
        played.episodes[0].turn_rewards = [1.0]
        critic = torch.tensor(values, dtype=torch.float64).numpy() if estimator == "gae" else None
        return algorithm.advantages(algorithm.build_batch([played]), None, critic)[0].tolist()

    assert advantages(50) == advantages(0)
    by_hand = {"gae": [0.26 + 0.72 * (0.87 + 0.72 * 1.7), 0.87 + 0.72 * 1.7, 1.7], "reinforce": [0.9 * 2.8, 2.8, 2.0]}
    assert advantages(50) == pytest.approx(by_hand[estimator])


TRL_LOSSES = {
    "grpo": ({"loss_type": "grpo", "beta": 0.3}, {"aggregation": "episode", "kl_loss_coef": 0.3}),
    "dapo": ({"loss_type": "dapo"}, {}),
    "bnpo with entropy": ({"loss_type": "bnpo", "entropy_coef": 0.2}, {"entropy_coef": 0.2}),
    "dr_grpo": ({"loss_type": "dr_grpo"}, {"aggregation": "constant"}),
    "gspo": (
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.003, "epsilon_high": 0.004},
        {"loss": "gspo", "aggregation": "episode", "clip_ratio": [0.997, 1.004]},
    ),
    "cispo": ({"loss_type": "cispo", "epsilon_high": 1.04}, {"loss": "cispo", "clip_ratio": [0.0, 1.04]}),
    **{
        f"{level}_{theirs}": (
            {"vllm_importance_sampling_mode": f"{level}_{theirs}"},
            {"correction": level, "correction_mode": ours},
        )
        for level in ("token", "sequence")
        for theirs, ours in (("truncate", "clip"), ("mask", "mask"))
    },
}


@pytest.mark.parametrize("name", TRL_LOSSES)
def test_the_gradient_equals_trls_on_one_fixed_batch(name, model_of, tmp_path):
    import datasets
    import trl

    (theirs, ours), folder, rng = TRL_LOSSES[name], model_of("qwen3"), random.Random(0)
    plain = tiny.plain(folder)
    groups = [
        group(*[(rng.random(), [turn(prompt, rng.choices(range(9), k=rng.randint(1, 9)))]) for _ in range(4)])
        for prompt in ([1, 2, 3], [1, 2, 4])
    ]
    episodes = [episode for each in lifelike(groups, plain, 0) for episode in each.usable]
    ours = BOUNDS | {"correction": "off", "epochs_per_step": 2} | ours
    trainer, batch = reference.trainer(folder, TEMPERATURE, algorithm=ours), build_batch(groups, **ours)
    gradients = recorded(trainer.optimizers["policy"], trainer.policy.model)
    report = trainer.step(batch, 0.0)

    arguments = {"epsilon": 0.03, "epsilon_high": 0.04, "use_bias_correction_kl": False} | theirs
    arguments |= {"vllm_importance_sampling_clip_min": 0.9, "vllm_importance_sampling_clip_max": 1.15}
    arguments |= {"temperature": TEMPERATURE, "max_completion_length": reference.TOKEN_LIMIT, "report_to": "none"}
    config = trl.GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, gradient_checkpointing=False, **arguments)
    peer = trl.GRPOTrainer(folder, lambda **_: [], config, datasets.Dataset.from_dict({"prompt": ["?"]}))
    peer.use_vllm, peer.current_gradient_accumulation_steps = "vllm_importance_sampling_mode" in theirs, 1
    nudge(peer.model, 1)

    def padded(rows):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)

    turns = [episode.turns[0] for episode in episodes]
    old = padded([tiny.plain_logprobs(plain, t.context, t.ids, TEMPERATURE).tolist() for t in turns])
    inputs = {
        "prompt_ids": padded([t.context for t in turns]),
        "prompt_mask": padded([[1] * len(t.context) for t in turns]),
        "completion_ids": padded([t.ids for t in turns]),
        "completion_mask": padded([[1] * len(t.ids) for t in turns]),
        "advantages": torch.tensor([batch.signal[span.start] for span in batch.spans], dtype=torch.float32),
        "sampling_per_token_logps": padded([t.logprobs for t in turns]),
        "num_items_in_batch": torch.tensor(len(batch.signal)),
    }
    loss = peer.compute_loss(peer.model, inputs | {"old_per_token_logps": old, "ref_per_token_logps": old})
    loss.backward()
    assert report.token_sums["pg_clipfrac"] > 0
    assert report.losses[1] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    assert relative_error(gradients[1], gradient_of(peer.model)) < 1e-4
