import random
import re

import skerry


class RunningTotal:
    """The model keeps a total over several turns. Each turn after the first needs its own last answer."""

    def __init__(self, turns: int = 3) -> None:
        self.turns = turns

    def reset(self, seed: int) -> str:
        self.random, self.turn = random.Random(seed), 0
        first, second = self.random.randint(2, 49), self.random.randint(2, 49)
        self.total = first + second
        return f"What is {first} + {second}?"

    def step(self, action: str) -> skerry.Feedback:
        numbers = re.findall(r"\d+", action)
        reward = (numbers[-1:] == [str(self.total)]) / self.turns
        self.turn += 1
        if self.turn == self.turns:
            return skerry.Feedback(reward=reward, done=True)
        more = self.random.randint(2, 9)
        self.total += more
        return skerry.Feedback(f"Now add {more} to that.", reward)
