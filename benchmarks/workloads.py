"""The jobs that both sides of the benchmark run."""

import json
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

MAX_NEW_TOKENS = {"math": 192, "fewshot": 16}
FEWSHOT_TOKENS = 600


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
    lr: float = 1e-6
    lora_rank: int | None = None
    trl_vllm: bool = False
    trl_micro_batch: int = 2

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, path: str) -> "Job":
        return cls(**json.loads(Path(path).read_text()))

    def report(self, step_ends: list[float], step_tokens: list[float]) -> None:
        """Leave the wall-clock end and the sampled tokens of each step for the parent process."""
        result = {"step_ends": step_ends, "step_tokens": step_tokens}
        if self.device == "cuda":
            import torch  # here, because Skerry's reward workers import this file

            result["gpu_bytes"] = torch.cuda.max_memory_allocated()
        Path(self.output, "result.json").write_text(json.dumps(result))


def prompts(workload: str, rows: list[dict[str, str]], tokenizer: Any, count: int) -> list[list[dict[str, str]]]:
    """`count` chats from GSM8K rows. The solved examples of `fewshot` come from the other end of the rows."""
    preamble = ""
    if workload == "fewshot":
        for row in reversed(rows):
            longer = f"{preamble}Question: {row['question']}\nAnswer: {row['answer']}\n\n"
            if len(tokenizer.encode(longer)) <= FEWSHOT_TOKENS + 20:
                preamble = longer
            if len(tokenizer.encode(preamble)) >= FEWSHOT_TOKENS - 20:
                break
        preamble += "Question: "
    return [[{"role": "user", "content": preamble + row["question"]}] for row in rows[:count]]


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A checksum of the tokens: it varies within every group, so neither side can skip one."""
    return [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]
