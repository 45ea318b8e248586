"""What long episodes cost in memory, in bytes sent to a rank and in bytes on disk, for ten times the turns.

Agents play through real sessions, against an engine that replies at once. Their episodes are then stored, packed for
two ranks, and pickled as a step sends them. A token is a byte of text.
"""

import argparse
import asyncio
import dataclasses
import random
import sys
import tempfile
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))

from puppet import Puppet, assistant, user

from skerry.agents.session import Sampler, Session
from skerry.algorithms.algorithm import Algorithm
from skerry.config import AgentConfig, AlgorithmConfig
from skerry.engines.protocol import Request
from skerry.records import Episode, Group, Message, Task, Turn
from skerry.storage.episode_store import Store
from skerry.training.distributed.rank_group import message_for
from skerry.training.micro_batches import MicroBatch, PackingRules
from skerry.training.packing import pack
from skerry.training.trainer import Trainer
from skerry.training.transport import Call

GROUP_SIZE = 2
RULES = PackingRules("cuda", shares_prefixes=True, can_reuse_prefix=False, has_adapter=False, rope_switch=None, ranks=2)
COLUMNS = ("weights", "advantages", "sampler_logprobs")

Rewrite = Callable[[list[Message]], list[Message]]  # what the model is shown, given all that has been said


def without_thinking(message: Message) -> Message:
    return message | {"content": message["content"].rpartition("|")[2]}


def masked(message: Message) -> Message:
    return user("(an old observation)") if message["role"] == "user" else message


AGENTS: dict[str, Rewrite] = {
    "keeps its history": lambda said: said,
    "drops old thinking": lambda said: [*map(without_thinking, said[:-2]), *said[-2:]],
    "masks old observations": lambda said: [*map(masked, said[:-5]), *said[-5:]],
    "keeps a sliding window": lambda said: said[-9:],
    "rewrites its first message": lambda said: [user(f"Notes after {len(said)} messages"), *said[1:]],
}


class Cost(NamedTuple):
    """In bytes."""

    peak_memory: int
    sent_to_a_rank: int
    on_disk: int


def words(rng: random.Random) -> str:
    return "".join(rng.choices("cdefghijk", k=24))


@dataclasses.dataclass
class InstantEngine:
    stop_id: int

    async def generate(self, request: Request) -> Turn:
        await asyncio.sleep(0)  # so that all episodes run at once
        rng = random.Random(request.seed)
        ids = [*f"{words(rng)}|{words(rng)}".encode(), self.stop_id]
        return Turn(request.context, ids, [-rng.random() for _ in ids], [0] * len(ids), "stop")


async def play(sampler: Sampler, rewrite: Rewrite, turns: int, seed: int) -> Episode:
    session = Session(sampler, seed, seed)
    rng = random.Random(seed)
    said: list[Message] = []
    for _ in range(turns):
        said.append(user(words(rng) + words(rng)))
        said.append(assistant(await session.chat(rewrite(said))))
    session.close()
    session.episode.reward = float(seed)
    return session.episode


def measure(rewrite: Rewrite, episodes: int, turns: int) -> Cost:
    puppet = Puppet([])
    sampler = dataclasses.replace(puppet.sampler(AgentConfig(max_turns=turns)), engine=InstantEngine(puppet.end))

    async def play_all(count: int, turns: int) -> list[Episode]:
        return await asyncio.gather(*(play(sampler, rewrite, turns, seed) for seed in range(count)))

    asyncio.run(play_all(1, turns=8))  # for imports and caches
    tracemalloc.start()
    played = asyncio.run(play_all(episodes, turns))
    groups = [
        Group(str(start), Task(start, {}, ""), 0, 0, played[start : start + GROUP_SIZE])
        for start in range(0, episodes, GROUP_SIZE)
    ]
    with tempfile.TemporaryDirectory() as folder, Store(Path(folder), "train") as store:
        for group in groups:
            store.add(group)
        on_disk = store.size

    batch = Algorithm(AlgorithmConfig()).build_batch(groups)
    sent = []
    for packs in pack(batch, batch.updates[0], RULES, budget=None):
        micro_batches = [
            MicroBatch(packed, {name: np.zeros(len(tokens), np.float32) for name in COLUMNS})
            for packed, tokens in packs
        ]
        sent.append(len(message_for(Call(Trainer.forward_backward, "policy", micro_batches))))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return Cost(peak, max(sent), on_disk)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=64)
    parser.add_argument("--turns", type=int, default=200, help="it is compared with a tenth as many")
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS))
    options = parser.parse_args()

    print(f"{options.episodes} episodes. MB at {options.turns // 10} turns and at {options.turns}, and the ratio.\n")
    print("| The agent | Peak memory | Sent to a rank | On disk |\n|---|---|---|---|")
    for name in options.agents:
        short, long = (measure(AGENTS[name], options.episodes, turns) for turns in (options.turns // 10, options.turns))
        cells = [f"{few / 1e6:.1f}, {many / 1e6:.1f} ({many / few:.1f})" for few, many in zip(short, long, strict=True)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
