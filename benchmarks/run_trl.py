"""Runs one job with TRL's GRPOTrainer, at the fastest settings found for it."""

import functools
import sys
import time
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.generation import vllm_generation
from workloads import OBSERVATION, Job, delay, reward


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.step_ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.step_ends.append(time.time())


def play(job: Job, chats: list[list[dict[str, str]]], trainer: GRPOTrainer) -> dict[str, Any]:
    """Each turn generates for all episodes, and then waits for their environments, which work side by side."""
    tokenizer = trainer.processing_class
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    answer = tokenizer.encode(f"\n<|im_start|>user\n{OBSERVATION}<|im_end|>\n<|im_start|>assistant\n")
    completions, masks = [[] for _ in chats], [[] for _ in chats]
    for turn in range(job.turns):
        contexts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        replies = trainer._generate_single_turn(contexts, None, 1)[0]
        for completion, mask, reply in zip(completions, masks, replies, strict=True):
            ending = [] if reply[-1] == tokenizer.eos_token_id else [tokenizer.eos_token_id]
            added = ending + answer if turn < job.turns - 1 else []
            completion += [*reply, *added]
            mask += [1] * len(reply) + [0] * len(added)
        time.sleep(job.median_delay * max(delay(chat, at % job.group_size, turn) for at, chat in enumerate(chats)))
    return {"prompt_ids": prompts, "completion_ids": completions, "logprobs": None, "env_mask": masks}


def main(job: Job) -> None:
    episodes = job.groups * job.group_size
    if job.trl_vllm:
        # TRL has no setting for this, and vLLM would use the checkpoint's bf16 on any processor.
        vllm_generation.LLM = functools.partial(vllm_generation.LLM, dtype=job.dtype)
    config = GRPOConfig(
        output_dir=job.output,
        max_steps=job.steps,
        learning_rate=job.lr,
        num_generations=job.group_size,
        max_completion_length=job.max_new_tokens,
        per_device_train_batch_size=job.trl_micro_batch,
        gradient_accumulation_steps=episodes // job.trl_micro_batch,
        shuffle_dataset=False,
        use_cpu=job.device == "cpu",
        bf16=job.precision == "bf16",
        model_init_kwargs={"dtype": job.dtype},
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        optim="adamw_torch_fused",
        use_vllm=job.trl_vllm,
        vllm_max_model_length=job.context_tokens,
        # The correction costs TRL a second forward pass.
        vllm_importance_sampling_correction=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    clock = Clock()
    tasks, rollout = Dataset.from_json(job.tasks), None if job.median_delay is None else functools.partial(play, job)
    trainer = GRPOTrainer(job.model, reward, config, train_dataset=tasks, callbacks=[clock], rollout_func=rollout)
    trainer.train()
    lengths = [log["completions/mean_length"] for log in trainer.state.log_history if "completions/mean_length" in log]
    job.report(clock.step_ends, [length * episodes for length in lengths])


if __name__ == "__main__":
    main(Job.load(sys.argv[1]))
