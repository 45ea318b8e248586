"""Samples one job's steps with Skerry's embedded engine, and trains nothing."""

import sys

from workloads import Job

from skerry.config import EngineConfig
from skerry.engines.embedded.scheduler import BatchScheduler
from skerry.engines.protocol import Request, Sampling
from skerry.models.loading import ModelSpec, load_tokenizer


def main(job: Job) -> None:
    tokenizer = load_tokenizer(job.model)
    core = BatchScheduler(ModelSpec(job.model, job.device, job.precision), EngineConfig(), tokenizer)
    sampling = Sampling(job.max_new_tokens, stop_ids=frozenset([tokenizer.eos_token_id]))

    def sample(prompts: list[list[int]]) -> int:
        core.restart(0)
        contexts = [prompt for prompt in prompts for _ in range(job.group_size)]
        turns = core.step({key: Request(context, sampling, key) for key, context in enumerate(contexts)}, [])
        while len(turns) < len(contexts):
            turns |= core.step({}, [])
        return sum(len(turn.ids) for turn in turns.values())

    job.time_sampling(tokenizer, sample)


if __name__ == "__main__":
    main(Job.load(sys.argv[1]))
