"""Skerry's features, and a seeded generator of few cases that hold every pair of them.

To add a feature, add an entry to `FEATURES`. `test_pairs.py` runs the cases.
"""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

AGENTS = Path(__file__).with_name("pair_agents.py")
CANDIDATES = 40  # that are tried for each case


@dataclass(frozen=True)
class Feature:
    """Something that a run has or lacks.

    A case has exactly one feature of each `kind`. A feature without a kind is a switch, which is on or off.
    `settings` turn it on. Where it needs files instead, `pair_projects.py` writes them.
    `shows` says of a finished `pair_runs.Run` whether the feature was really at work.
    `cost` is the processes that it adds which import torch, since those are most of a case's time.
    """

    name: str
    settings: dict = field(default_factory=dict)
    shows: Callable | None = None
    kind: str | None = None
    cost: int = 0


FEATURES = [
    Feature("async", {"rollout": {"max_staleness": 2}}, lambda run: any(run.metric("rollout/staleness/mean"))),
    Feature("lora", {"lora": {"rank": 2}}, lambda run: (run.folder / "adapter").is_dir(), cost=1),
    Feature("little_memory", {"optimizer": {"state": "8bit"}, "trainer": {"activation_checkpointing": True}}),
    Feature("hybrid", shows=lambda run: "recurrent layers" in (run.folder / "run.log").read_text()),
    Feature("critic", {"algorithm": {"estimator": "gae"}}, lambda run: any(run.metric("train/critic/loss"))),
    Feature("two_ranks", {"trainer": {"processes": 2}}, cost=2),
    Feature("partitioned", {"engine": {"placement": "partitioned"}}, lambda run: run.was_partitioned(), cost=2),
    Feature("islands", {"islands": {"rounds": 3, "sync_every": 2, "lead_cap": 2, "quorum": 2}}, cost=2),
    Feature("frozen_router", {"trainer": {"freeze_router": True}}),
    Feature("dynamic_sampling", {"rollout": {"dynamic_sampling": True}}),
    Feature("mix"),
    Feature("evaluation", {"eval": {"every": 2}}),
    Feature("images", shows=lambda run: all(episode["images"] for episode in run.episodes())),
    Feature("odd_columns"),
    Feature("messy_chats", shows=lambda run: run.has_said("Be brief.")),
    Feature("plain_torch", {"kernels": "torch"}, lambda run: "fused" not in (run.folder / "run.log").read_text()),
    Feature("single_turn", kind="agent"),
    Feature("tools", {"agent": {"tools": [f"{AGENTS}:look"]}}, lambda run: run.has_said("A rock."), kind="agent"),
    Feature("env", {"agent": {"env": f"{AGENTS}:TwoMoves"}}, lambda run: run.has_said("Once more."), kind="agent"),
    Feature("own_loop", {"agent": {"run": f"{AGENTS}:ask_twice"}}, lambda run: run.has_said("Sure?"), kind="agent"),
    Feature("sigkill", kind="stop"),
    Feature("ctrl_c", kind="stop"),
    Feature("sigterm", kind="stop"),
    Feature("sighup", kind="stop"),
    Feature("closed_pipe", kind="stop"),
]

# The cases of `make test`. Every seed's cases begin with them.
QUICK = [
    {
        "async",
        "critic",
        "dynamic_sampling",
        "mix",
        "evaluation",
        "odd_columns",
        "messy_chats",
        "hybrid",
        "env",
        "sigkill",
    },
    {"async", "images", "frozen_router", "islands", "tools", "closed_pipe"},
]


def features_of(case):
    """A case is a set of names. These are its features, in the table's order."""
    return [feature for feature in FEATURES if feature.name in case]


def name_of(case):
    return "-".join(feature.name for feature in features_of(case))


def cases(seed):
    """Cases in which any two choices meet, where "off" is a choice too. Each is the best of some greedy candidates."""
    rng = random.Random(seed)
    axes = _axes()
    missing = {
        frozenset(pair)
        for first, second in itertools.combinations(axes, 2)
        for pair in itertools.product(first, second)
    }
    found = [frozenset(case) for case in QUICK]
    for case in found:
        missing -= _pairs([next((name for name in axis if name in case), axis[-1]) for axis in axes])
    while missing:
        candidates = [_candidate(axes, missing, rng) for _ in range(CANDIDATES)]
        best = max(candidates, key=lambda choices: len(_pairs(choices) & missing) - _cost(choices))
        missing -= _pairs(best)
        found.append(frozenset(feature.name for feature in features_of(best)))
    return found


def _axes():
    """The lists of choices that exclude each other. A switch's last choice is "off"."""
    axes = {}
    for feature in FEATURES:
        choices = [feature.name] if feature.kind else [feature.name, f"no {feature.name}"]
        axes.setdefault(feature.kind or feature.name, []).extend(choices)
    return list(axes.values())


def _candidate(axes, missing, rng):
    """It starts from a missing pair, and takes on each other axis the choice that adds most, or else costs least."""
    choices = list(rng.choice(sorted(map(sorted, missing))))

    def merit(choice):
        gain = sum(frozenset((choice, other)) in missing for other in choices)
        return gain, -_cost([choice]), rng.random()

    for axis in rng.sample(axes, len(axes)):
        if set(axis).isdisjoint(choices):
            choices.append(max(axis, key=merit))
    return choices


def _pairs(choices):
    return set(map(frozenset, itertools.combinations(choices, 2)))


def _cost(choices):
    return sum(feature.cost for feature in features_of(choices))
