"""Token sequences: they behave like lists, and what they share is stored once."""

import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry.records import Episode, Turn
from skerry.tokens import TokenSequence, TokenStore

IMAGE_TOKEN = -(2**62)

id_lists = st.lists(st.sampled_from([IMAGE_TOKEN, 0, 1, 150_000]), max_size=8)
bounds = st.none() | st.integers(-30, 30)


def joined(parts):
    return sum(parts, TokenSequence())


@given(st.lists(id_lists, max_size=4), bounds, bounds, st.sampled_from([None, 1, 2, -1]))
def test_a_sequence_behaves_like_the_list_of_its_ids(parts, start, stop, step):
    sequence = joined(parts)[start:stop:step]
    expected = [token for part in parts for token in part][start:stop:step]

    assert sequence == expected == sequence.tolist() == list(sequence)
    assert sequence != [*expected, 1]
    assert [sequence[index] for index in range(-len(expected), len(expected))] == expected * 2
    assert list(reversed(sequence)) == expected[::-1]
    assert [7] + sequence + [8] == [7, *expected, 8]  # noqa: RUF005
    assert np.asarray(sequence).dtype == np.int64
    assert np.asarray(sequence).tolist() == expected
    with pytest.raises(IndexError):
        sequence[len(expected)]


@given(st.lists(id_lists, max_size=3), id_lists, id_lists)
def test_the_common_prefix_is_found_across_spans(shared, first_tail, second_tail):
    prefix = joined(shared)
    first = prefix + first_tail
    second = prefix + second_tail

    length = first.common_prefix_length(second)

    assert first.tolist()[:length] == second.tolist()[:length]
    assert length == min(len(first), len(second)) or first[length] != second[length]
    assert first.startswith(second) == (length == len(second))


def test_a_sequence_does_not_change_with_what_it_was_made_from_or_into():
    ids = [1, 2, 3]
    sequence = TokenSequence(ids)

    ids[0] = 9
    np.asarray(sequence)[1] = 9
    sequence.toarray()[2] = 9

    assert sequence == [1, 2, 3]


def test_sequences_that_are_pickled_together_cost_their_distinct_tokens():
    whole = TokenSequence(range(10_000))
    prefixes = [whole[:stop] for stop in range(100, 10_000, 100)]

    pickled = pickle.dumps(prefixes)

    assert pickle.loads(pickled) == prefixes
    assert len(pickled) < 1.1 * len(pickle.dumps(whole))


def test_copies_of_copies_go_deeper_than_pythons_recursion():
    rng = random.Random(0)
    store = TokenStore()
    history = []
    for turn in range(sys.getrecursionlimit() + 100):
        history.append(rng.randrange(1000))
        latest = store.add([-turn, *history])

    assert pickle.loads(pickle.dumps(latest)) == [-turn, *history]


@given(st.lists(st.tuples(st.lists(st.integers(0, 1), max_size=5), st.lists(st.integers(0, 1), max_size=2))))
def test_a_turn_extends_the_longest_sample_that_its_context_begins_with(calls):
    episode = Episode([Turn(context, ids, [], [number], "stop") for number, (context, ids) in enumerate(calls)])

    expected = []
    for turn, (context, ids) in zip(episode.turns, calls, strict=True):
        prefixes = [sample for sample in expected if context[: len(sample["ids"])] == sample["ids"]]
        if not prefixes:
            expected.append({"turns": []})
        sample = max(prefixes, key=lambda sample: len(sample["ids"]), default=expected[-1])
        sample["ids"] = context + ids
        sample["turns"].append(turn)

    assert [{"ids": sample.ids, "turns": sample.turns} for sample in episode.samples()] == expected


def test_records_do_not_wait_for_numpy():
    code = "import sys, skerry.records; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
