"""Every chat template in TRL's package: what is written is read back, and SFT's tokens are a rollout's."""

import asyncio
import functools
import re
from pathlib import Path

import pytest
import real_templates
from puppet import assistant, user

from skerry.chat.demonstrations import Demonstrator
from skerry.errors import BadMessages

# These take content only as a list of parts, which Skerry gives them when it loads their processor.
NEED_A_PROCESSOR = {"idefics2", "idefics3", "llava_next", "smolvlm"}
NAMES = [name for name in real_templates.NAMES if name not in NEED_A_PROCESSOR]
# They show tools, but neither write a call nor tell the model how to.
REFUSE_TOOLS = {"lfm2", "lfm2_v3"}
# They write a string's quotes without escaping them, so that no reader could find its end.
CANNOT_QUOTE = {"lfm2_2_5", "lfm2_2_5_v2", "lfm2_2_5_vl_v2"}

TYPES = {"code": "string", "label": "string", "options": "object", "ratio": "number", "times": "integer"}
PROPERTIES = {name: {"type": kind, "description": "Any."} for name, kind in TYPES.items()}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["code"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": PARAMETERS}}
    for name in ("edit", "run_it")
]
NESTED = {"depth": {"flags": [True, None, 2], "name": "é"}}

chat_format = functools.cache(real_templates.chat_format)


def conversation(name):
    """Two questions. With tools, the first is answered after two calls."""
    form = chat_format(name)
    code = "    if a < b:\n\n\t\treturn [1]  \n" + ("" if name in CANNOT_QUOTE else "print('\\n', \"}\")\n")
    arguments = [{"code": code, "label": "007", "options": NESTED}, {"code": "12", "ratio": -0.5, "times": 3}]
    calls = [
        {"id": f"call0000{number}", "type": "function", "function": {"name": tool, "arguments": given}}
        for number, (tool, given) in enumerate(zip(("edit", "run_it"), arguments, strict=True))
    ]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": "Done."}
        for call in calls
    ]
    has_tools = form.traits.shows_tools and name not in REFUSE_TOOLS
    calling = [assistant("") | {"reasoning_content": "Use both.", "tool_calls": calls}, *results] if has_tools else []
    first = assistant("It is 4.") | {"reasoning_content": "Add them.\n\nThat gives 4."}
    chat = [user("Add."), *calling, first, user("Again."), assistant("<think>Once more.</think>Still 4.")]
    if not can_think(name):
        chat = [{key: value for key, value in message.items() if key != "reasoning_content"} for message in chat]
        chat[-1] = assistant("Still 4.")
    return chat, TOOLS if has_tools else []


def can_think(name):
    """Templates that know no thinking still take it within the text, unless they leave that out beside a call."""
    traits = chat_format(name).traits
    return bool(traits.own_layout) or not traits.shows_tools


async def roll_out(session, chat, tools):
    """Play the chat's other messages to the model, and return what it said."""
    messages, replies = [], []
    for message in session.sampler.format.with_calls_apart(chat):
        if message["role"] != "assistant":
            messages = messages + session.normalise([message])
            continue
        reply = await session.sample(messages, tools)
        for call, given in zip(reply.calls, message.get("tool_calls", ()), strict=False):
            call["id"] = given["id"]
        session.commit(reply)
        messages = reply.messages
        replies.append(reply.parsed)
    return replies


@pytest.mark.parametrize("name", NAMES)
def test_what_is_written_is_read_and_sft_has_a_rollouts_tokens(name):
    form = chat_format(name)
    chat, tools = conversation(name)
    written = Demonstrator(form, None).episode(chat, len(chat), tools)
    session = real_templates.session(form, [turn.ids for turn in written.turns])
    replies = asyncio.run(roll_out(session, chat, tools))

    calls = [call["function"] for message in chat for call in message.get("tool_calls", ())]
    assert [call["function"] for reply in replies for call in reply.calls] == calls
    assert [reply.content.strip() for reply in replies if reply.content] == ["It is 4.", "Still 4."]
    thoughts = ["Use both."] * bool(tools) + ["Add them.\n\nThat gives 4.", "Once more."]
    assert [reply.reasoning for reply in replies if reply.reasoning] == (thoughts if can_think(name) else [])

    def texts(episode):
        decode = form.renderer.tokenizer.decode
        return [(decode(list(turn.context)), decode(turn.ids)) for turn in episode.turns]

    sampled = session.episode
    assert texts(sampled) == texts(written)
    assert [(list(turn.sequence), turn.finish) for turn in sampled.turns] == [
        (list(turn.sequence), "stop") for turn in written.turns
    ]
    trained = [turn for sample in sampled.samples() for turn in sample.turns]
    assert sorted(map(id, trained)) == sorted(map(id, sampled.turns))
    for sample in sampled.samples():
        assert all(sample.ids.startswith(turn.sequence) for turn in sample.turns)


def test_the_error_for_a_broken_call_reaches_every_model():
    chat = [user("Add."), assistant("A broken call."), {"role": "tool", "content": "Not JSON."}]
    with_tools = [name for name in NAMES if chat_format(name).traits.shows_tools]
    assert [name for name in with_tools if "Not JSON." not in chat_format(name).prompt(chat, TOOLS)] == []


@pytest.mark.parametrize("name", sorted(REFUSE_TOOLS))
def test_a_template_whose_calls_cannot_be_known_is_refused_with_the_cause(name):
    with pytest.raises(BadMessages, match="does not show how the model is to write a call"):
        chat_format(name).check_calls()


def test_nine_in_ten_templates_that_show_tools_work():
    showing = {name for name in NAMES if chat_format(name).traits.shows_tools}
    assert len(showing & REFUSE_TOOLS) <= len(showing) / 10


def test_the_manual_lists_every_family():
    manual = (Path(__file__).parents[2] / "docs/chat-formats.md").read_text(encoding="utf-8")
    for name in {*NAMES} - REFUSE_TOOLS:
        form = chat_format(name)
        assert not form.traits.shows_tools or re.search(rf"\| {form.call_reader.syntax.name}\b", manual)


@pytest.mark.parametrize("name", [name for name in NAMES if "system" in real_templates.source(name)])
def test_no_later_system_message_vanishes(name):
    def system(text):
        return {"role": "system", "content": text}

    form = chat_format(name)
    chat = [system("First."), system("Second."), user("Ask."), system("Third."), assistant("So."), system("Fourth.")]
    if "System role not supported" in real_templates.source(name):
        with pytest.raises(BadMessages, match="System role not supported"):
            form.prompt([*chat, user("Go on.")])
        return
    prompt = form.prompt([*chat, user("Go on.")])
    assert [text for text in ("First.", "Second.", "Third.", "Fourth.", "Go on.") if text not in prompt] == []


@pytest.mark.parametrize(
    ("name", "closers"),
    [
        ("qwen2_5_base", {"<|im_end|>"}),
        ("qwen3_5_think", {"<|im_end|>"}),
        ("gptoss", {"<|return|>", "<|call|>"}),
        ("glm4_7", {"<|user|>", "<|observation|>"}),
        ("gemma4", {"<turn|>", "<|tool_response>"}),
        ("llama3_1", {"<|eot_id|>"}),
        ("llama3_1_v2", {"<|eot_id|>"}),
        ("cohere2", {"<|END_OF_TURN_TOKEN|>"}),
        ("phi3", {"<|end|>"}),
        ("olmo3_instruct", {"<|im_end|>", "<|eos|>"}),
        ("inkling", {"<|content_model_end_sampling|>"}),
        ("muse_spark", {"<|eot|>"}),
        ("mistral_nemo", {"<|eos|>"}),
    ],
)
def test_the_tokens_that_close_a_turn(name, closers):
    assert chat_format(name).traits.closers.tokens == closers
