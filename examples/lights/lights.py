import random
import re

from PIL import Image, ImageDraw

import skerry

MEANINGS = {"red": "stop", "yellow": "wait", "green": "go"}
QUESTION = "This is a traffic light. Should a driver go, stop or wait? Answer in one word."


class Lights:
    """One picture, drawn from the seed. Without looking at it, the best score is a third."""

    def reset(self, seed: int) -> list[dict[str, object]]:
        rng = random.Random(seed)
        self.colour = rng.choice(list(MEANINGS))
        picture = Image.new("RGB", (128, 128), (rng.randint(0, 90),) * 3)
        ImageDraw.Draw(picture).circle((rng.randint(36, 92), rng.randint(36, 92)), rng.randint(16, 34), self.colour)
        return [{"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": QUESTION}]}]

    def step(self, action: str) -> skerry.Feedback:
        return skerry.Feedback(reward=re.findall(r"\w+", action.lower()) == [MEANINGS[self.colour]], done=True)
