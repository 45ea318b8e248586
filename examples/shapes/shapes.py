import random
import re

from PIL import Image, ImageDraw

import skerry

COLOURS = ["red", "green", "blue", "yellow", "purple"]
SIDES = {"triangle": 3, "square": 4, "circle": 64}


class Shapes:
    """One picture, drawn from the seed. Without looking at it, the best score is 0.27."""

    def reset(self, seed: int) -> list[object]:
        rng = random.Random(seed)
        self.colour, self.shape = rng.choice(COLOURS), rng.choice(list(SIDES))
        picture, place = Image.new("RGB", (128, 128), "white"), (rng.randint(44, 84), rng.randint(44, 84))
        ImageDraw.Draw(picture).regular_polygon((place, rng.randint(22, 42)), SIDES[self.shape], fill=self.colour)
        return [picture, "What is this? Answer briefly."]

    def step(self, action: str) -> skerry.Feedback:
        """Half a point each for naming the right colour and the right shape, and no other."""
        words = set(re.findall(r"\w+", action.lower()))
        right = {"colour": words & set(COLOURS) == {self.colour}, "shape": words & set(SIDES) == {self.shape}}
        return skerry.Feedback(reward=sum(right.values()) / 2, done=True, info=right)
