"""Where a reply's thinking ends, as far as its text shows."""

import re

# What opens thinking, and what closes it. A chat template may write the opener, so a closer counts without one.
DELIMITERS = {
    "<think>": "</think>",  # Qwen, DeepSeek, GLM
    "<thinking>": "</thinking>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel>thought": "<channel|>",  # Gemma
    "<|channel|>analysis": "<|channel|>final<|message|>",  # gpt-oss
}
# Without its special tokens, gpt-oss's reply reads "analysisLet me see.assistantfinal4", or just "final4".
FINAL_CHANNEL = "assistantfinal"
OPENS_WITH_ANALYSIS = re.compile(r"analysis[^\s.,:;!?_-]")
OPENS_WITH_FINAL = re.compile(r"\Afinal(?=[A-Z0-9\\$*<#]|-\d)")


def after_thinking(reply: str) -> str | None:
    """The text that follows the last thinking. None if that thinking never ends."""
    closers = [closer for closer in (*DELIMITERS.values(), FINAL_CHANNEL) if closer in reply]
    start = max((reply.rfind(closer) + len(closer) for closer in closers), default=0)
    rest = reply[start:]
    if any(opener in rest for opener in DELIMITERS):
        return None
    if start:
        return rest
    return None if OPENS_WITH_ANALYSIS.match(rest) else OPENS_WITH_FINAL.sub("", rest)
