import random
import re

import skerry

COLOURS = ["red", "green", "blue", "yellow", "black", "white"]
THINGS = ["key", "coin", "ring", "map", "book", "pen", "hat", "cup", "ball", "bell", "shoe", "lamp", "fish", "rope"]


class Boxes:
    """The model opens a box, and must then say what was in it. So the right answer depends on its own first move."""

    def reset(self, seed: int) -> str:
        rng = random.Random(seed)
        self.boxes = dict(zip(rng.sample(COLOURS, 3), rng.sample(THINGS, 3), strict=True))
        self.opened: str | None = None
        facts = " ".join(f"The {colour} box holds a {thing}." for colour, thing in self.boxes.items())
        return f"{facts} Which box do you open?"

    def step(self, action: str) -> skerry.Feedback:
        words = set(re.findall(r"\w+", action.lower()))
        if self.opened:
            return skerry.Feedback(reward=words & set(THINGS) == {self.boxes[self.opened]}, done=True)
        if len(named := words & set(self.boxes)) != 1:
            return skerry.Feedback(done=True)
        self.opened = named.pop()
        return skerry.Feedback("You look inside. What do you find?")
