"""Real coding agents, with only their URL and key set, against a model with Qwen3.5's template: make test-agents."""

import json
import socket
import subprocess
import tempfile
from pathlib import Path

import fixed_replies
import pytest

import skerry

# The model says this call in every turn. The second time, it tells mini-swe-agent that the task is done.
COMMAND = "if [ -e made ]; then echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; else touch made; fi"
QUIET = {"DO_NOT_TRACK": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "PATH": "/usr/local/bin:/usr/bin:/bin"}


def codex(folder, session):
    provider = f'{{name="skerry", base_url="{session.base_url}", env_key="OPENAI_API_KEY"}}'
    settings = [f"model_providers.skerry={provider}", 'model_provider="skerry"', "analytics.enabled=false"]
    flags = [word for setting in settings for word in ("-c", setting)]
    program = folder / "node_modules/.bin/codex"
    return [program, "exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", *flags, "Make a file."]


def mini_swe_agent(folder, session):
    program = folder / "mini/bin/mini"
    return [program, "--yolo", "--exit-immediately", "--model", "openai/gpt-4o", "--task", "Make a file."]


@pytest.mark.parametrize(
    ("command", "tool", "argument", "value"),
    [
        (codex, "exec", "input", f"text(await tools.exec_command({json.dumps({'cmd': COMMAND})}))"),
        (mini_swe_agent, "bash", "command", COMMAND),
    ],
    ids=["codex", "mini"],
)
def test_an_agent_finishes_a_call_and_its_turns_share_their_prefix(
    command, tool, argument, value, project, tmp_path, request
):
    if not (folder := request.config.getoption("agents")):
        pytest.skip("it needs the agents: make test-agents")
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []

    def run(session):
        with tempfile.TemporaryDirectory() as home:
            variables = QUIET | {"HOME": home, "OPENAI_BASE_URL": session.base_url, "OPENAI_API_KEY": session.api_key}
            variables |= {"MSWEA_CONFIGURED": "true", "MSWEA_COST_TRACKING": "ignore_errors"}
            done = subprocess.run(
                command(Path(folder).resolve(), session),
                cwd=home,
                env=variables,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
            )
            # Codex goes on until agent.max_turns, and takes the empty reply there for an error.
            return {"reward": float(Path(home, "made").exists()), "output": (done.stdout + done.stderr)[-2000:]}

    parameter = f"<parameter={argument}>\n{value}\n</parameter>"
    call = f"\n\n<tool_call>\n<function={tool}>\n{parameter}\n</function>\n</tool_call>"
    model = fixed_replies.save(
        tmp_path / "model", "qwen3_5_think", [["\n", "Try it.\n", "</think>", call, "<|im_end|>"]]
    )
    rollout = {"groups_per_step": 1, "group_size": 2, "max_new_tokens": 8, "max_concurrent_episodes": 2}
    skerry.train(project | {"model": model, "steps": 1, "rollout": rollout, "agent": {"run": run, "max_turns": 2}})

    episodes = list(skerry.episodes(project["output"], tokens=True))
    assert [episode["reward"] for episode in episodes] == [1, 1], episodes[0]["info"]
    for episode in episodes:
        first, second = episode["turns"]
        sequence = first["context"] + first["ids"]
        assert second["context"][: len(sequence)] == sequence
