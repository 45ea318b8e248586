import os
import subprocess
import sys
from pathlib import Path

import skerry


def solve(prompt: str, session: skerry.AgentSession) -> None:
    """Any program will do, in any language. agent.reward scores the model's last reply."""
    access = {"OPENAI_BASE_URL": session.base_url, "OPENAI_API_KEY": session.api_key}
    command = [sys.executable, Path(__file__).with_name("program.py")]
    subprocess.run(command, input=prompt.encode(), env=os.environ | access, stdout=subprocess.DEVNULL, check=True)
