"""A command-line agent that knows nothing of Skerry: it answers a question, and then checks its answer."""

import json
import os
import sys
import urllib.request


def ask(messages: list[dict[str, str]]) -> str:
    request = urllib.request.Request(
        f"{os.environ['OPENAI_BASE_URL']}/chat/completions",
        json.dumps({"model": "any", "messages": messages}).encode(),
        {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request) as response:
        return json.load(response)["choices"][0]["message"]["content"]


chat = [{"role": "user", "content": sys.stdin.read()}]
chat += [{"role": "assistant", "content": ask(chat)}, {"role": "user", "content": "Check that, and give the answer."}]
print(json.dumps({"answer": ask(chat)}))
