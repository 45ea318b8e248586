"""The cost of an episode follows its distinct tokens. `make bench-long-episodes` measures it at full size."""

import json
import random

import long_episodes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry.attention import prefix_tree
from skerry.attention.prefix_tree import PrefixTree, tree_order


@pytest.mark.parametrize("agent", ["keeps its history", "masks old observations", "rewrites its first message"])
def test_ten_times_the_turns_cost_at_most_twelve_times_as_much(agent, monkeypatch):
    monkeypatch.setattr(prefix_tree, "SORTED_AT_ONCE", 2**14)  # as small a part of these episodes as of a real batch
    # orjson reserves many times a line's size, which in a batch of one group would hide all else.
    monkeypatch.setattr("skerry.storage.json_values.dumps", lambda value: json.dumps(value).encode())
    short, long = (long_episodes.measure(long_episodes.AGENTS[agent], 2, turns) for turns in (6, 60))
    assert long.peak_memory <= 12 * short.peak_memory
    assert long.sent_to_a_rank <= 12 * short.sent_to_a_rank
    assert long.on_disk <= 12 * short.on_disk


@given(seed=st.integers(0, 10**6), stretch=st.integers(1, 9))
def test_sorting_in_stretches_gives_the_order_of_whole_sequences(seed, stretch):
    rng = random.Random(seed)
    sequences = [np.array(rng.choices([-1, 1, 256], k=rng.randint(1, 8))) for _ in range(rng.randint(1, 30))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prefix_tree, "SORTED_AT_ONCE", 1)
        patch.setattr(prefix_tree, "LEAST_SORTED", stretch)
        order = tree_order(sequences)
    assert order == sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())

    tree = PrefixTree([sequences[index] for index in order])
    chosen = sorted(rng.sample(range(len(order)), rng.randint(1, len(order))))
    assert tree.select(chosen).shared == PrefixTree([tree.sequences[index] for index in chosen]).shared
