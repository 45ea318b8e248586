import random

import openai

import skerry

ANIMALS = ["cat", "dog", "fox", "hen", "owl", "ram"]


async def solve(session: skerry.AgentSession, notes: int = 12) -> dict[str, float]:
    """Reads notes one by one and is then asked about the first. When its context is full, it summarises."""
    rng = random.Random(session.seed)
    secret = rng.choice(ANIMALS)
    texts = [f"Remember: the secret animal is the {secret}."]
    texts += [f"Note: shelf {shelf} holds {rng.randint(2, 99)} books." for shelf in range(1, notes)]
    async with openai.AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as client:

        async def say(history: list[dict[str, str]], text: str) -> list[dict[str, str]]:
            messages = [*history, {"role": "user", "content": text}]
            reply = await client.chat.completions.create(model=session.model, messages=messages)
            return [*messages, {"role": "assistant", "content": reply.choices[0].message.content}]

        history, compactions = [], 0
        for text in [*texts, "What is the secret animal?"]:
            try:
                history = await say(history, text)
            except openai.BadRequestError as error:
                if error.code != "context_length_exceeded":
                    raise
                # The last exchange goes, to make room for the request.
                summary = (await say(history[:-2], "Sum up what to remember."))[-1]["content"]
                history, compactions = await say([], f"So far: {summary}\n{text}"), compactions + 1
    return {"reward": float(secret in history[-1]["content"].lower()), "compactions": compactions}
