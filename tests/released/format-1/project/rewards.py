import asyncio
import os


async def low_share(completion, answer, scale=1.0):
    """With HOLD set, most later tasks never end, so that a run can be stopped at a known place."""
    if os.environ.get("HOLD") and answer > 5 and answer not in (7, 8):
        await asyncio.Event().wait()
    return scale * sum(ord(letter) < 128 for letter in completion) / 4
