"""Random episodes, and the plain padded GRPO that the trainer must equal."""

import asyncio
import dataclasses
import functools
import math
import random
from concurrent.futures import Executor, Future
from unittest import mock

import pytest
import tiny
import torch

from skerry.algorithms.algorithm import Algorithm
from skerry.config import AlgorithmConfig, LoraConfig, OptimizerConfig, TrainerConfig
from skerry.islands.base_weights import BaseWeights
from skerry.models.loading import ModelSpec
from skerry.records import Episode, Group, Task, Turn
from skerry.training import step
from skerry.training.client import TrainerClient
from skerry.training.models import Specs
from skerry.training.optimizer import LearningRates
from skerry.training.packing import pack
from skerry.training.step import train_step
from skerry.training.trainer import Trainer
from skerry.training.transport import LocalTransport
from skerry.training.weight_sender import TrainerWeights, WeightSender
from skerry.workers.rpc import ThreadClient

TOKEN_LIMIT, VALUE_CLIP = 40, 0.02


def turn(context, ids, logprob=-5.0):
    return Turn(list(context), list(ids), [logprob] * len(ids), [0] * len(ids), "stop")


def group(*rewarded_turns):
    episodes = [Episode(list(turns), reward=reward) for reward, turns in rewarded_turns]
    return Group("0.0", Task(0, {}, ""), 0, 0, episodes)


def random_groups(seed, count=3, longest=12):
    """A system prompt for all, few distinct tokens so that branches meet, later turns, and rewritten histories."""
    rng = random.Random(seed)

    def tokens(least=1):
        return rng.choices([5, 6, 7, tiny.EOS], k=rng.randint(least, longest))

    def turns(prompt):
        made, context = [], prompt
        for _ in range(rng.randint(1, 3)):
            made.append(turn(context, tokens(), rng.uniform(-8, -4)))
            context = rng.choice([context + made[-1].ids + tokens(0), prompt[:2] + tokens(), context])
        return made

    system = tokens(0)
    prompts = [rng.choice([system, system, []]) + tokens() for _ in range(count)]
    return [group(*[(rng.random(), turns(prompt)) for _ in range(rng.randint(2, 4))]) for prompt in prompts]


def padded_gradient(folder, groups, temperature=1.0, autocast=False):
    """Every turn is a row of one right-padded batch. Returns the loss, the mean entropy and the gradient.

    `folder` may also be a model.
    """
    model = folder if isinstance(folder, torch.nn.Module) else tiny.plain(folder)
    rows = []
    for each in groups:
        rewards = torch.tensor([episode.reward for episode in each.episodes], dtype=torch.float64)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        rows += [(t, a.item()) for episode, a in zip(each.episodes, advantages, strict=True) for t in episode.turns]
    sequences = [torch.tensor(t.context + t.ids) for t, _ in rows]
    ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
    mask = torch.arange(ids.shape[1]) < torch.tensor([len(sequence) for sequence in sequences])[:, None]
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        logits = model(ids, attention_mask=mask.long(), use_cache=False).logits
    logprobs = (logits.float() / temperature).log_softmax(-1)
    loss, entropy, count = 0.0, 0.0, sum(len(t.ids) for t, _ in rows)
    for row, (t, advantage) in zip(logprobs, rows, strict=True):
        row = row[len(t.context) - 1 : len(t.context) + len(t.ids) - 1]
        chosen = row[range(len(t.ids)), t.ids]
        correction = (chosen.detach() - torch.tensor(t.logprobs)).exp().clamp(max=2)
        loss = loss - (advantage * (chosen - chosen.detach()).exp() * correction).sum() / count
        entropy -= (row.exp() * row).sum().item() / count
    loss.backward()
    return loss.item(), entropy, gradient_of(model)


def build_batch(groups, **algorithm):
    return Algorithm(AlgorithmConfig(**algorithm), TOKEN_LIMIT).build_batch(groups)


class InlineExecutor(Executor):
    """Runs each call at once, on the caller's thread."""

    def submit(self, function, /, *args, **kwargs):
        future = Future()
        future.set_result(function(*args, **kwargs))
        return future


class LocalTrainer(Trainer):
    """A trainer that tests call directly. Its methods also drive it through a client, as a run does."""

    def __init__(self, specs, config, algorithm, *args):
        super().__init__(specs, config, algorithm, *args)
        self.config = config
        self.algorithm = algorithm

    def step(self, batch, lr, critic_lr=0.0):
        rates = LearningRates(lr, critic_lr)
        return self._with_client(lambda client: train_step(client, self.algorithm, batch, rates))

    def logprobs(self, batch):
        return self._with_client(lambda client: step.token_logprobs(client, batch))

    def pack(self, batch, budget=None):
        """The micro-batches of all the batch's episodes."""
        (packs,) = pack(batch, range(len(batch.episodes)), self.models.packing_rules(self.policy), budget)
        return packs

    def weights(self, frozen_too=False):
        return list(self.policy.trainable.weights(frozen_too))

    @functools.cached_property
    def sender(self):
        return WeightSender(self.policy, self.ranks)

    @functools.cached_property
    def base_weights(self):
        return BaseWeights(self.policy, self.ranks)

    def _with_client(self, work):
        async def connect_and_work():
            executor = InlineExecutor()
            return await work(await TrainerClient.connect(LocalTransport(executor, self), executor, self.config))

        return asyncio.run(connect_and_work())


def weights_of(trainer, executor):
    """What an engine loads from a trainer that works on `executor`."""
    return TrainerWeights(ThreadClient(executor, trainer.sender), prefill_tokens=0 if trainer.models.critic else 2**20)


def trainer(folder, *args, **settings):
    return LocalTrainer(*trainer_arguments(folder, *args, **settings))


def trainer_arguments(
    folder,
    temperature=1.0,
    device="cpu",
    precision="fp32",
    algorithm=(),
    optimizer=(),
    lora=None,
    kernels="auto",
    **settings,
):
    spec = ModelSpec(folder, device, precision, lora=lora and LoraConfig(**lora), kernels=kernels)
    spec = dataclasses.replace(spec, trains_vision=settings.get("train_vision", False))
    algorithm = AlgorithmConfig(**dict(algorithm))
    teacher = algorithm.teacher and ModelSpec(algorithm.teacher, device, precision)
    return (
        Specs(spec, teacher, spec if algorithm.estimator == "gae" else None),
        TrainerConfig(**settings),
        Algorithm(algorithm, TOKEN_LIMIT),
        OptimizerConfig(**dict(optimizer)),
        temperature,
        VALUE_CLIP,
        None,
    )


def packed_gradient(trainer, groups, budget=None):
    """The loss, the mean entropy and the gradient of a step that changes no weight."""
    trainer.config = trainer.config.model_copy(update={"micro_batch_tokens": budget})
    optimizer = trainer.optimizers["policy"]
    with mock.patch.object(optimizer, "_max_grad_norm", math.inf), mock.patch.object(optimizer._adam, "step"):
        report = trainer.step(build_batch(groups), 0.0)
    sums = report.token_sums
    return report.losses[0], sums["entropy"] / sums["tokens"], gradient_of(trainer.policy.model)


def token_logprobs(trainer, groups, temperature=1.0):
    """The log-probs of each episode's tokens."""
    batch = build_batch(groups, estimator="reinforce")
    with mock.patch.object(trainer._objectives["policy"], "_temperature", temperature):
        logprobs = trainer.logprobs(batch)
    return [logprobs[span].tolist() for span in batch.spans]


def gradient_of(model):
    return {
        name: p.grad.cpu().clone() if p.grad is not None else torch.zeros(p.shape)
        for name, p in model.named_parameters()
    }


def relative_error(actual, expected):
    """The worst over parameters. One whose gradient is nothing but rounding is judged against the whole."""
    assert actual.keys() == expected.keys()
    floor = 1e-3 * torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
    return max(((actual[name] - value).norm() / max(value.norm(), floor)).item() for name, value in expected.items())


def assert_same(actual, expected):
    assert actual[:2] == pytest.approx(expected[:2], rel=1e-4, abs=1e-5)
    assert relative_error(actual[2], expected[2]) < 1e-4
