"""A whole step by the formulas, slowly: one forward a turn, and one token at a time."""

import copy
import math
import statistics

import torch
from reference import TOKEN_LIMIT, VALUE_CLIP, gradient_of

from skerry.models.critic import HEAD_GAIN


def nudge(model, seed):
    """Stands in for an update. Adam would blow up the rounding in gradients that are nearly zero."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            generator = torch.Generator().manual_seed(seed + sum(name.rpartition("model.")[2].encode()))
            size = 0.0001 if name.startswith("head.") else 0.004
            parameter += size * torch.randn(parameter.shape, generator=generator).to(parameter.device)


def outputs(model, episode, temperature):
    """The log-probs, entropies and hidden states at an episode's sampled tokens."""
    logprobs, entropies, hidden = [], [], []
    for turn in episode.turns:
        output = model(torch.tensor([turn.context + turn.ids[:-1]]), output_hidden_states=True, use_cache=False)
        rows = (output.logits[0, len(turn.context) - 1 :] / temperature).log_softmax(-1)
        logprobs += [row[token] for row, token in zip(rows, turn.ids, strict=True)]
        entropies += [-(row.exp() * row).sum() for row in rows]
        hidden += output.hidden_states[-1][0, len(turn.context) - 1 :]
    return logprobs, entropies, hidden


def value_of(critic, hidden):
    return critic.head(hidden / hidden.square().mean().sqrt() * HEAD_GAIN / len(hidden))[0]


def kl(d, form):
    exp = math.exp if isinstance(d, float) else torch.exp
    return {"k1": d, "k2": d * d / 2, "k3": exp(-d) - 1 + d}[form]


class Row:
    """What is fixed about one episode during the step."""

    def __init__(self, episode, siblings, models, temperature):
        self.episode, self.siblings, self.length = episode, siblings, episode.action_tokens
        self.sampler = [logprob for turn in episode.turns for logprob in turn.logprobs]
        with torch.no_grad():
            self.old, self.reference, self.teacher = (
                [value.item() for value in outputs(models[name], episode, temperature)[0]]
                for name in ("policy", "reference", "teacher")
            )
            self.values = [value_of(models["critic"], h).item() for h in outputs(models["critic"], episode, 1.0)[2]]

    def estimate(self, config):
        r, n = self.episode.reward, len(self.siblings)
        if config.estimator not in ("reinforce", "gae"):
            value = {
                "grpo": lambda: (r - statistics.fmean(self.siblings)) / (statistics.stdev(self.siblings) + 1e-6),
                "dr_grpo": lambda: r - statistics.mean(self.siblings),
                "reinforce_baseline": lambda: r - statistics.mean(self.siblings),
                "rloo": lambda: r - (sum(self.siblings) - r) / (n - 1),
                "distill": lambda: 0.0,
            }[config.estimator]()
            self.advantages = [value] * self.length
            return
        form = config.kl_estimator or "k1"
        rewards = [-config.kl_reward_coef * kl(p - q, form) for p, q in zip(self.old, self.reference, strict=True)]
        for number, reward in enumerate(self.episode.turn_rewards, 1):
            rewards[sum(len(turn.ids) for turn in self.episode.turns[:number]) - 1] += reward
        rewards[-1] += r - sum(self.episode.turn_rewards)
        values = [*self.values, 0.0] if config.estimator == "gae" else [0.0] * (self.length + 1)
        deltas = [rewards[t] + config.gamma * values[t + 1] - values[t] for t in range(self.length)]
        decay = config.gamma * config.gae_lambda
        self.advantages = [sum(decay**k * delta for k, delta in enumerate(deltas[t:])) for t in range(self.length)]
        self.returns = [advantage + value for advantage, value in zip(self.advantages, values, strict=False)]

    def correction(self, t, config):
        gaps = [old - sampler for old, sampler in zip(self.old, self.sampler, strict=True)]
        log = {"token": gaps[t], "sequence": sum(gaps), "geometric": statistics.fmean(gaps), "off": 0}
        w, (low, high) = math.exp(log[config.correction]), config.correction_bounds
        return {"truncate": min(w, high), "clip": min(max(w, low), high), "mask": w * (low <= w <= high)}[
            config.correction_mode
        ]

    def policy_losses(self, model, config, temperature):
        logprobs, entropies, _ = outputs(model, self.episode, temperature)
        mean = sum(now - old for now, old in zip(logprobs, self.old, strict=True)) / self.length
        for t, now in enumerate(logprobs):
            a = self.advantages[t] + bool(config.teacher) * config.distill_coef * (self.teacher[t] - self.old[t])
            ratio = (now - self.old[t]).exp()
            if config.loss == "gspo":
                # Where tokens weigh differently, each has the episode's ratio but its own gradient.
                same = len(set(self.advantages)) == 1 and not config.teacher and config.correction != "token"
                ratio = mean.exp() if same else mean.exp().detach() * (now - now.detach()).exp()
            if config.loss == "cispo":
                loss = -ratio.clamp(*config.clip_ratio).item() * a * now
            else:
                loss = -min(ratio * a, ratio.clamp(*config.clip_ratio) * a)
                if config.dual_clip and a < 0 and ratio > config.dual_clip:
                    loss = -config.dual_clip * a
            penalty = config.kl_loss_coef * kl(now - self.reference[t], config.kl_estimator or "k3")
            yield loss * self.correction(t, config) + penalty - config.entropy_coef * entropies[t]

    def value_losses(self, critic):
        for hidden, old, target in zip(outputs(critic, self.episode, 1.0)[2], self.values, self.returns, strict=True):
            value = value_of(critic, hidden)
            near = old + (value - old).clamp(-VALUE_CLIP, VALUE_CLIP)
            yield max((value - target) ** 2, (near - target) ** 2) / 2


def step(groups, config, temperature, **models):
    """The loss and the gradient of each of the policy's updates, and of the critic's."""
    count = min(config.updates_per_step, len(groups))
    shares = [groups[u * len(groups) // count : (u + 1) * len(groups) // count] for u in range(count)]
    updates = [
        [Row(e, [other.reward for other in g.usable], models, temperature) for g in share for e in g.usable]
        for share in shares
    ]
    live = [row for rows in updates for row in rows if not (config.mask_truncated and row.episode.truncated)]
    for row in live:
        row.estimate(config)
    if live and (config.whiten or (config.whiten is None and config.estimator.startswith("reinforce"))):
        everything = [advantage for row in live for advantage in row.advantages]
        mean, variance = statistics.mean(everything), statistics.variance(everything) if everything[1:] else 0
        for row in live:
            row.advantages = [(advantage - mean) / math.sqrt(variance + 1e-8) for advantage in row.advantages]

    def descend(model, losses_of):
        results = []
        for rows in [rows for rows in updates if set(rows) & set(live)] * config.epochs_per_step:
            model.zero_grad()
            sums = [(sum(losses_of(row, model)), row.length) for row in rows if row in live]
            loss = {
                "token": sum(total for total, _ in sums) / sum(row.length for row in rows),
                "episode": sum(total / length for total, length in sums) / len(rows),
                "constant": sum(total for total, _ in sums) / (len(rows) * TOKEN_LIMIT),
            }[config.aggregation]
            loss.backward()
            results.append((loss.item(), gradient_of(model)))
            nudge(model, len(results))
        return results

    policy = descend(copy.deepcopy(models["policy"]), lambda row, model: row.policy_losses(model, config, temperature))
    return policy, descend(copy.deepcopy(models["critic"]), Row.value_losses) if config.estimator == "gae" else []
