"""Replies as real models write them, which is not always as their templates do."""

import asyncio
import functools

import pytest
import real_templates
from puppet import assistant, user

from skerry.chat.demonstrations import Demonstrator
from skerry.errors import BadMessages

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
FUNCTION = {"name": "note", "description": "Notes.", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": FUNCTION}]
JSON_CALL = '<tool_call>\n{"name": "note", "arguments": {"text": "%s"}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=note>\n<parameter=%s>\n%s\n</parameter>\n</function>\n</tool_call>"
HARMONY_THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"

chat_format = functools.cache(real_templates.chat_format)


def parse(name, written, tools=TOOLS):
    form = chat_format(name)
    return form.parse(written, form.prompt([user("Think within <think> first.")], tools), tools)


def arguments(reply):
    return [call["function"]["arguments"] for call in reply.calls]


def play(name, turns, first, *observations, tools=()):
    """The episode in which the model says `turns`, and is answered with `observations`."""

    async def main():
        session = real_templates.session(chat_format(name), turns)
        messages = []
        for added in [first, *([each] for each in observations)]:
            reply = await session.sample(messages + session.normalise(added), tools)
            session.commit(reply)
            messages = reply.messages
        return session.episode

    return asyncio.run(main())


def text_of(name, ids):
    return chat_format(name).renderer.tokenizer.decode(list(ids))


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("qwen3", f"<think>Perhaps {JSON_CALL % 'a'}</think>No."),
        ("qwen2_5", f"<think>Perhaps {JSON_CALL % 'a'}</think>No."),
        ("qwen3", f"<think>Hm.</think><think>{JSON_CALL % 'a'}</think>No."),
        ("qwen3_5_think", f"Perhaps {XML_CALL % ('text', 'a')}</think>No."),
        ("gemma4", "<|channel>thought\n<|tool_call>call:note{}<tool_call|><channel|>No."),
        (
            "gptoss",
            "<|channel|>analysis<|message|>to=functions.note {}<|end|><|start|>assistant<|channel|>final<|message|>No.",
        ),
    ],
)
def test_a_call_within_thinking_is_no_call(name, written):
    reply = parse(name, written)
    assert (reply.calls, reply.content, reply.malformed) == ([], "No.", None)


@pytest.mark.parametrize("tools", [(), TOOLS])
@pytest.mark.parametrize(
    ("name", "written"),
    [("qwen3", "<think>It is 4"), ("qwen3_5_think", "It is 4"), ("gptoss", "<|channel|>analysis<|message|>It is 4")],
)
def test_thinking_that_never_ends_leaves_no_text(name, written, tools):
    reply = parse(name, written, tools)
    assert (reply.reasoning, reply.content, reply.is_unfinished) == ("It is 4", "", True)


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.note<|channel|>commentary json",
        "<|channel|>commentary to=functions.note <|constrain|>json",
        "<|channel|>analysis to=functions.note",
    ],
)
def test_harmonys_recipient_stands_before_or_after_the_channel(header):
    reply = parse("gptoss", HARMONY_THOUGHT + header + '<|message|>{"count": 2}')
    assert (reply.reasoning, reply.content, arguments(reply)) == ("Hm.", "", [{"count": 2}])


@pytest.mark.parametrize(
    ("name", "call"), [("qwen3", JSON_CALL), ("qwen3_coder", XML_CALL % ("text", "%s"))], ids=["json", "xml"]
)
@pytest.mark.parametrize("text", ["a </think> b", "<think>", "</tool_call> <tool_call>", "x </parameter> y", " 12 "])
def test_tags_within_an_argument_are_only_text(name, call, text):
    assert arguments(parse(name, call % text)) == [{"text": text}]


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", "null", "null"),
        ("text", '"a"', '"a"'),
        ("count", "12", 12),
        ("count", "twelve", "twelve"),
        ("count", "NaN", "NaN"),
        ("maybe", "12", "12"),
        ("maybe", "None", None),
        ("unknown", "[1, 'a']", [1, "a"]),
        ("unknown", "__import__('os')", "__import__('os')"),
    ],
)
def test_a_value_without_quotes_gets_its_schemas_type(key, written, value):
    assert arguments(parse("qwen3_coder", XML_CALL % (key, written))) == [{key: value}]


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("qwen3_coder", "<tool_call>\n<function=note>\n<parameter=text>\ncut off"),
        ("qwen3_coder", "<tool_call>note()</tool_call>"),
        ("glm4_7", "</think><tool_call>note<arg_key>text</arg_key></tool_call>"),
        ("gemma4", '<|tool_call>call:note{text:<|"|>a}<tool_call|>'),
        ("gptoss", " to=functions.note<|channel|>commentary<|message|>{"),
        ("olmo3_instruct", "<function_calls>note(text=open('x'))</function_calls>"),
        ("olmo3_instruct", "<function_calls>note(count=1e999)</function_calls>"),
        ("qwen3", "<tool_call>" + "[" * 100_000),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_call_is_named_and_not_made(name, written):
    reply = parse(name, written)
    assert reply.malformed
    assert not reply.calls


def test_llamas_own_end_of_a_call_takes_the_place_of_the_templates():
    turns = ['{"name": "note", "parameters": {"count":1}}<|eos|>', "Done.<|eot_id|>"]
    episode = play("llama3_1", turns, [user("Go.")], {"role": "tool", "content": "ok"}, tools=TOOLS)
    assert turns[0] + "<|start_header_id|>ipython" in text_of("llama3_1", episode.turns[1].context)


@pytest.mark.parametrize(
    ("name", "begun", "prompt_end", "rest", "reasoning"),
    [
        ("qwen2_5", "It is ", "assistant\nIt is ", "4<|im_end|>", ""),
        ("qwen3", "<think>\nFirst", "assistant\n<think>\nFirst", " add.</think>4<|im_end|>", "add."),
        ("qwen3_5_think", "<think>First", "assistant\n<think>\nFirst", " add.</think>4<|im_end|>", "add."),
        ("qwen3_5_think", "It is ", "</think>\n\nIt is ", "4<|im_end|>", ""),
        ("deepseek_r1_distill", "<think>So.</think>It is ", "<think>\nSo.\n</think>\n\nIt is ", "4<|eos|>", ""),
        ("gptoss", "It is ", "<|channel|>final<|message|>It is ", "4<|return|>", ""),
    ],
)
def test_a_prefilled_turn_goes_on_and_stays_one_message(name, begun, prompt_end, rest, reasoning):
    episode = play(name, [rest], [user("Add."), assistant(begun)])
    assert text_of(name, episode.turns[0].context).endswith(prompt_end)
    assert (episode.reply.reasoning, episode.reply.content) == (reasoning, "4")
    _, whole = episode.messages
    assert whole["content"].startswith(begun)
    assert whole["content"].endswith("4")


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_think", "llama3_1", "gptoss", "deepseek_r1_distill", "gemma3"])
@pytest.mark.parametrize("is_open", [True, False])
def test_text_that_is_templated_already_is_not_templated_again(name, is_open):
    form = chat_format(name)
    chat = [user("Add."), assistant("4"), user("Again.")]
    text = form.renderer.render(chat[:1], is_open=is_open).removeprefix("<|bos|>")
    assert form.prompt([user(text)]) == form.prompt(chat[:1])
    assert form.prompt([user(text), *chat[1:]]) == form.prompt(chat)
    with pytest.raises(BadMessages, match="no system prompt or tools can be added"):
        form.prompt([{"role": "system", "content": "Be brief."}, user(text)])


def test_a_message_that_the_template_leaves_out_is_named():
    with pytest.raises(BadMessages, match=r"leaves out the message with the role 'critic' that reads 'Wrong\.'"):
        chat_format("gptoss").prompt([user("Add."), {"role": "critic", "content": "Wrong."}, user("So?")])


def test_thinking_that_the_model_could_never_write_is_refused():
    demonstrator = Demonstrator(real_templates.chat_format("qwen3", thinks=False), None)
    with pytest.raises(BadMessages, match="turns thinking off"):
        demonstrator.episode([user("Add."), assistant("<think>So.</think>4")], 2)


def test_text_that_the_template_would_drop_beside_a_call_is_refused():
    call = assistant("Let me see.") | {"tool_calls": [{"function": {"name": "note", "arguments": {}}}]}
    with pytest.raises(BadMessages, match="Let me see"):
        Demonstrator(chat_format("llama3_1"), None).episode([user("Add."), call], 2, TOOLS)
