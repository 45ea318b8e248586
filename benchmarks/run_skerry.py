"""Runs one job with Skerry, at its default settings."""

import json
import sys
from pathlib import Path

from workloads import Job

import skerry


def main(job: Job) -> None:
    agent = {"reward": f"{Path(__file__).with_name('workloads.py')}:reward"}
    if job.median_delay is not None:
        agent["env"] = f"{Path(__file__).with_name('slow_environment.py')}:Environment"
    run = skerry.train(
        {
            "model": job.model,
            "output": f"{job.output}/run",
            "steps": job.steps,
            "device": job.device,
            "precision": job.precision,
            "data": {"train": job.tasks, "shuffle": False},
            "agent": agent,
            "rollout": {
                "groups_per_step": job.groups,
                "group_size": job.group_size,
                "max_new_tokens": job.max_new_tokens,
            }
            | ({} if job.max_staleness is None else {"max_staleness": job.max_staleness}),
            "lora": {"rank": job.lora_rank},
            "optimizer": {"lr": job.lr},
        }
    )
    events = map(json.loads, (run / "events.jsonl").read_text().splitlines())
    rows = skerry.metrics(run)
    tokens = [row["rollout/response_len/mean"] * row["rollout/num_episodes"] for row in rows]
    if any(row["rollout/zero_std_ratio"] for row in rows):
        sys.exit("A group had equal rewards and was skipped, so the two sides did not do the same job.")
    if any(row["rollout/turns"] != job.turns for row in rows):
        sys.exit("An episode ended early, so the two sides did not do the same job.")
    dropped = sum(episode["action_tokens"] for episode in skerry.episodes(run) if episode["drop_reason"])
    ends = [event["time"] for event in events if event["event"] == "step_trained"]
    job.report(ends, tokens, dropped / (dropped + sum(tokens)))


if __name__ == "__main__":
    main(Job.load(sys.argv[1]))
