"""Samples one job's steps with vLLM, in its own process and without HTTP, and trains nothing."""

import os
import sys

from workloads import Job

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

from vllm import LLM, SamplingParams


def main(job: Job) -> None:
    engine = LLM(job.model, dtype=job.dtype, max_model_len=job.context_tokens, generation_config="vllm")
    sampling = SamplingParams(n=job.group_size, max_tokens=job.max_new_tokens, logprobs=0, detokenize=False)

    def sample(prompts: list[list[int]]) -> int:
        engine.reset_prefix_cache()  # as after a weight update
        replies = engine.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
        return sum(len(output.token_ids) for reply in replies for output in reply.outputs)

    job.time_sampling(engine.get_tokenizer(), sample)


if __name__ == "__main__":
    main(Job.load(sys.argv[1]))
