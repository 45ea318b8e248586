"""What rewards are told of a reply's thinking."""

import pytest
from puppet import Puppet


def seen(reply, opened=False, special=False, tools=False, parsed=False):
    """What a reward gets of the reply."""

    async def look():
        return "Nothing."

    async def reward(**given):
        return {"reward": 1, "given": [given["completion"], given.get("unfinished_thinking")]}

    puppet = Puppet([reply])
    if opened:
        template = puppet.tokenizer.chat_template
        puppet.tokenizer.chat_template = template + "{% if add_generation_prompt %}{{ '<think>\\n' }}{% endif %}"
    if special:
        puppet.tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    if parsed:
        fields = {"reasoning_content": {"open": "<think>", "close": "</think>"}, "content": {}}
        puppet.tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    return puppet.episode(reward=reward, tools=[look] * tools, debug=True).info["given"]


@pytest.mark.parametrize("tools", [False, True])
@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    ("reply", "opened", "unfinished"),
    [
        ("Perhaps 4", True, True),
        ("Perhaps 4</think>5", True, False),
        ("<think>Perhaps 4</think>5", False, False),
        ("<think>Perhaps 4", False, True),
    ],
)
def test_a_reward_sees_the_thinking_tags_and_whether_it_was_closed(reply, opened, unfinished, special, tools):
    assert seen(reply, opened, special, tools) == [reply, unfinished]


@pytest.mark.parametrize(
    ("reply", "opened", "unfinished"),
    [("Perhaps 4", True, True), ("Perhaps 4</think>5", True, False), ("<think>4", False, True)],
)
def test_the_completion_is_whole_even_if_the_tokenizer_can_parse_thinking_out(reply, opened, unfinished):
    assert seen(reply, opened, tools=True, parsed=True) == [reply, unfinished]
