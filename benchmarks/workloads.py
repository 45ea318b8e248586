"""The jobs that both sides of the benchmark run."""

import json
import random
import time
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

MAX_NEW_TOKENS = {"math": 192, "fewshot": 16, "agent": 32, "long": 16}
EXAMPLE_TOKENS = {"fewshot": 600, "agent": 400, "long": 4000}
OBSERVATION = "Go on with the next step."
Chat = list[dict[str, str]]


@dataclass(frozen=True)
class Job:
    """One timed run. It travels to the process that runs it as a JSON file."""

    model: str
    tasks: str
    output: str
    precision: str
    steps: int
    max_new_tokens: int
    device: str = "cpu"
    groups: int = 4
    group_size: int = 8
    context_tokens: int = 2048  # for vLLM
    lr: float = 1e-6
    turns: int = 1
    median_delay: float | None = None  # of the environment, if there is one
    max_staleness: int | None = None
    lora_rank: int | None = None
    trl_vllm: bool = False
    trl_micro_batch: int = 2

    @property
    def dtype(self) -> str:
        return {"fp32": "float32", "bf16": "bfloat16"}[self.precision]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, path: str) -> Self:
        return cls(**json.loads(Path(path).read_text()))

    def report(self, step_ends: list[float], step_tokens: list[float], dropped: float = 0.0) -> None:
        """Leave the wall-clock end and the sampled tokens of each step, and the share of tokens dropped."""
        result = {"step_ends": step_ends, "step_tokens": step_tokens, "dropped": dropped}
        if self.device == "cuda":
            import torch  # here, because Skerry's reward workers import this file

            result["gpu_bytes"] = torch.cuda.max_memory_allocated()
        Path(self.output, "result.json").write_text(json.dumps(result))

    def time_sampling(self, tokenizer: Any, sample: Callable[[list[list[int]]], int]) -> None:
        """`sample` takes a step's prompts, and returns how many tokens it drew."""
        chats = [json.loads(line)["prompt"] for line in Path(self.tasks).read_text().splitlines()]
        ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        step_ends: list[float] = []
        step_tokens: list[float] = []
        for start in range(0, len(ids), self.groups):
            step_tokens.append(sample(ids[start : start + self.groups]))
            step_ends.append(time.time())
        self.report(step_ends, step_tokens)


def gsm8k_rows(source: str) -> list[dict[str, str]]:
    """The first 2,000 rows of GSM8K's training set."""
    # Imported here, because the peers import this file and have no Skerry.
    from skerry.config import Source
    from skerry.data import sources

    table = sources.read(Source(path=source, subset="main"), "--data", "train")
    return [table.get(index) for index in range(min(table.count, 2000))]


def prompts(workload: str, rows: list[dict[str, str]], tokenizer: Any, count: int) -> list[Chat]:
    """`count` chats from GSM8K rows. The solved examples come from the other end of the rows."""
    examples = ""
    wanted = EXAMPLE_TOKENS.get(workload, 0)
    for row in reversed(rows):
        if len(tokenizer.encode(examples)) >= wanted - 20:
            break
        longer = f"{examples}Question: {row['question']}\nAnswer: {row['answer']}\n\n"
        if len(tokenizer.encode(longer)) <= wanted + 20:
            examples = longer
    system = [{"role": "system", "content": examples}] if workload == "agent" else []
    preamble = f"{examples}Question: " if examples and not system else ""
    return [[*system, {"role": "user", "content": preamble + row["question"]}] for row in rows[:count]]


def delay(chat: Chat, episode: int, turn: int) -> float:
    """How many times its median the environment takes to answer. `episode` counts within the group."""
    return random.Random(f"{chat[-1]['content']} {episode} {turn}").lognormvariate(0, 1.2)


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A checksum of the tokens: it varies within every group, so neither side can skip one."""
    return [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]
