"""Writes the task files beside it. A pair is held out in both orders, so no test sum is trained the other way round."""

import itertools
import json
import random
from pathlib import Path

HELD_OUT_PAIRS = 100

pairs = list(itertools.combinations(range(2, 50), 2))
random.Random(0).shuffle(pairs)
for name, share in {"test": pairs[:HELD_OUT_PAIRS], "train": pairs[HELD_OUT_PAIRS:]}.items():
    rows = [{"prompt": f"What is {a} + {b}?", "answer": a + b} for pair in share for a, b in (pair, pair[::-1])]
    Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
