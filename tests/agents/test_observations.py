"""Whatever an environment or a tool returns reaches the model as text."""

import numpy as np
import pytest
from puppet import Puppet, contents
from templates import HERMES

from skerry.records import Feedback

VALUES = [
    (0, "0"),
    (0.0, "0.0"),
    (False, "False"),
    ([], "[]"),
    ({}, "{}"),
    ((0, 1), "[0, 1]"),
    ({"at": np.array([0, 1]), "fuel": np.float32(0.1), "type": "grid"}, '{"at": [0, 1], "fuel": 0.1, "type": "grid"}'),
    ({(0, 1): "wall"}, "{(0, 1): 'wall'}"),
    (np.int64(0), "0"),
    (np.bool_(False), "False"),
    (np.zeros((2, 1), np.float32), "[[0.0], [0.0]]"),
    (np.arange(1500), str(list(range(1500)))),
    ("half of a pair: \ud83d", "half of a pair: ?"),
]
values = pytest.mark.parametrize(("value", "text"), VALUES, ids=[text[:20] for _, text in VALUES])


def showing(value):
    class Showing:
        def reset(self):
            self.steps = 0
            return value

        def step(self, action):
            self.steps += 1
            return Feedback(value, done=self.steps == 2)

    return Showing


@values
def test_an_observation_from_reset_and_from_step_is_shown(value, text):
    assert contents(Puppet(["a"]).episode(env=showing(value), debug=True), "user") == [text] * 3


@values
def test_a_tools_result_is_shown(value, text):
    puppet = Puppet([HERMES % ("look", "{}"), "0"])

    def look():
        return value

    episode = puppet.episode(tools=[look], reward=lambda: 1, max_result_tokens=10_000, debug=True)
    assert contents(episode, "tool") == [text]


def test_an_observation_of_zero_can_be_inline():
    episode = Puppet(["<s>", "a"]).episode(env=showing(0), observations="inline", limits={"stop": ("<s>",)}, debug=True)
    assert contents(episode, "assistant") == ["<s>0a"]


def test_a_list_of_texts_from_an_environment_is_lines():
    assert contents(Puppet(["a"]).episode(env=showing(["one", "two"]), debug=True), "user") == ["one\ntwo"] * 3
