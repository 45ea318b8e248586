"""Rewards in real worker processes, with no model and no torch."""

import asyncio
import contextlib
import textwrap

from skerry.agents.setup import AgentSetup
from skerry.config import AgentConfig
from skerry.records import Episode, LastReply, Task, Turn

TASK = Task(0, {"prompt": "Go."}, "Go.")


def said(text, opening=()):
    """An episode whose one reply is `text`, with a token for each character."""
    turn = Turn([1], [2] * len(text), [], [], "stop")
    return Episode([turn], [*opening, {"role": "assistant", "content": text}], reply=LastReply(text, content=text))


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


@contextlib.asynccontextmanager
async def scoring(debug=False, **agent):
    """Yields a function that scores a completion, and returns its episode."""
    setup = AgentSetup(AgentConfig(**{"timeout": 20} | agent), None, debug)

    async def score(completion=""):
        episode = said(completion)
        await setup.rewards.score_episode(TASK, episode, 0)
        await setup.rewards.score_group(TASK, [episode])
        return episode

    async with contextlib.AsyncExitStack() as stack:
        await setup.start(stack)
        yield score


def scored(completions=("",), **agent):
    """The episodes of these completions, scored all at once."""

    async def main():
        async with scoring(**agent) as score:
            return await asyncio.gather(*map(score, completions))

    return asyncio.run(main())
