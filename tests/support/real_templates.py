"""The chat templates of real models, which TRL's package carries, on a tokenizer that has their special tokens."""

import importlib.util
import re
from pathlib import Path

import tiny
from tokenizers import AddedToken

from skerry.agents.session import Sampler, Session
from skerry.chat.format import ChatFormat
from skerry.chat.rendering import Renderer
from skerry.engines.protocol import Sampling
from skerry.records import Turn

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja") if not file.stem.endswith("_training"))

SPECIAL = re.compile(
    r'<\|"\|>|<\|\w+\|?>|<\w+\|>|<\uff5c(?!DSML)[\w\u2581]+\uff5c>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</?assistant>|<image>'
)
# These are tokens too, but decoding does not hide them.
PLAIN = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
THINKING_ON = {"enable_thinking": True, "thinking": True}


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer(name, pieces=()):
    """Bytes, the template's tokens, and each of `pieces` as one token. As in a base model, EOS ends no turn."""
    template = source(name)
    words = tiny.tokenizer(template)
    words.add_special_tokens({"eos_token": "<|eos|>", "extra_special_tokens": sorted({*SPECIAL.findall(template)})})
    plain = [*(token for token in PLAIN if token in template), *pieces]
    words.add_tokens([AddedToken(token, normalized=False) for token in plain])
    return words


def chat_format(name, thinks=True):
    renderer = Renderer(tokenizer(name))
    renderer.variables = {key: thinks for key in THINKING_ON if renderer.reads(key)}
    return ChatFormat(renderer)


class Recital:
    """An engine that samples the given ids, a list for each turn, until a stop token."""

    def __init__(self, turns):
        self._turns = iter(turns)

    async def generate(self, request):
        ids = next(self._turns)
        stops = [place + 1 for place, token in enumerate(ids) if token in request.sampling.stop_ids]
        ids = ids[: min(stops, default=None)]
        return Turn(request.context, ids, [-1.0] * len(ids), [0] * len(ids), "stop" if stops else "length")


def session(form, turns):
    """A session in which the model says `turns`, each as ids or as text."""
    words = form.renderer.tokenizer
    stop_ids = frozenset(words.convert_tokens_to_ids([*form.traits.closers.tokens, words.eos_token]))
    ids = [words.encode(turn, add_special_tokens=False) if isinstance(turn, str) else turn for turn in turns]
    return Session(Sampler(Recital(ids), form, Sampling(10_000, stop_ids=stop_ids), 100_000, 20), 0, 0)
