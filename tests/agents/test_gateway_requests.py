"""What coding agents send to the gateway, through the real SDKs, to models with real chat templates."""

import asyncio

import anthropic
import openai
import pytest
import real_templates
from puppet import Puppet, user

from skerry.agents.gateway import server

SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}
FUNCTION = {"name": "shell", "description": "Runs.", "parameters": SCHEMA}
ANSWER = "Easy.\n</think>\n\nDone."


def call(name, key="command", value="ls"):
    return f"<tool_call>\n<function={name}>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"


def calling(*calls):
    return "Look first.\n</think>\n\n" + "\n".join(calls)


class Qwen(Puppet):
    """A puppet with Qwen3.5's template."""

    def __init__(self, replies):
        super().__init__(replies)
        self.tokenizer = real_templates.tokenizer("qwen3_5_think")
        self.end = self.tokenizer.convert_tokens_to_ids("<|im_end|>")

    def serve(self, talk, **gateway):
        """The episode in which `talk` gets OpenAI's client and Anthropic's."""

        async def run(session):
            keys = {"api_key": session.api_key, "max_retries": 0}
            async with (
                openai.AsyncOpenAI(base_url=session.base_url, **keys) as first,
                anthropic.AsyncAnthropic(base_url=session.anthropic_url, **keys) as second,
            ):
                await talk(first, second)
            return 1

        return self.episode(run=run, debug=True, gateway=gateway, limits={"max_new_tokens": 1000})

    @property
    def prompts(self):
        return [self.text(request.context) for request in self.requests]


def test_codexs_tools_and_developer_messages(capsys):
    tools = [
        {
            "type": "custom",
            "name": "apply_patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": "a: B"},
        },
        {"type": "namespace", "name": "files", "description": "", "tools": [{"type": "function"} | FUNCTION]},
        {"type": "web_search"},
    ]

    async def talk(client, _):
        added = {"type": "additional_tools", "role": "developer", "tools": [tools.pop(1)]}
        items = [added, {"role": "developer", "content": "Be careful."}, user("Fix it.")]
        ask = dict(
            model="m", instructions="You code.", tools=tools, include=["reasoning.encrypted_content"], store=False
        )
        async with client.responses.stream(input=items, **ask) as stream:
            thought, patch, listing = (await stream.get_final_response()).output
        assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", "  + a\n")
        assert (listing.namespace, listing.name, listing.arguments) == ("files", "shell", '{"command": "ls"}')

        items += [
            {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content},
            patch.model_dump(),
            {"type": "item_reference", "id": listing.id},
            {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Patched."},
            {"type": "function_call_output", "call_id": listing.call_id, "output": "a.py"},
        ]
        assert (await client.responses.create(input=items, **ask)).output_text == "Done."

    model = Qwen([calling(call("apply_patch", "input", "  + a\n"), call("files__shell")), ANSWER])
    assert len(model.serve(talk).samples()) == 1
    assert all(text in model.prompts[1] for text in ("You code.", "Be careful.", "a: B", "Runs.", "Patched.", "a.py"))
    assert "web_search" not in model.prompts[0]
    assert capsys.readouterr().out.count("'web_search', which is a provider's own") == 1


def test_claude_codes_requests():
    tools = [
        {"type": "bash_20250124", "name": "bash"},
        {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
        {"name": "later", "input_schema": SCHEMA, "defer_loading": True},
    ]
    document = {
        "type": "document",
        "title": "Notes",
        "source": {"type": "text", "media_type": "text/plain", "data": "Buy milk."},
    }

    async def talk(_, client):
        async def ask(number, messages):
            header = {"type": "text", "text": f"x-anthropic-billing-header: cch={number};"}
            return await client.beta.messages.create(
                model="claude-opus",
                max_tokens=999,
                system=[header, {"type": "text", "text": "You code.", "cache_control": {"type": "ephemeral"}}],
                messages=messages,
                tools=tools,
                thinking={"type": "adaptive"},
                metadata={"user_id": "u"},
                context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            )

        messages = [user([document, {"type": "text", "text": "Fix it."}]), {"role": "system", "content": "Plan first."}]
        first = await ask(1, messages)
        assert [block.type for block in first.content] == ["thinking", "tool_use"]
        await client.messages.create(model="claude-haiku-4-5", max_tokens=99, messages=[user("Make a title.")])

        content = [{"type": "text", "text": "No such file."}, {"type": "tool_reference", "tool_name": "later"}]
        result = {"type": "tool_result", "tool_use_id": first.content[1].id, "is_error": True, "content": content}
        messages += [
            {"role": "assistant", "content": first.content},
            user([result]),
            {"role": "system", "content": "Hurry."},
        ]
        assert (await ask(2, messages)).content[1].text == "Done."

    model = Qwen([calling(call("bash")), "So.</think>A title", ANSWER])
    episode = model.serve(talk, untrained_models=["*haiku*"])
    assert (len(episode.turns), len(episode.samples()), len(episode.branches)) == (2, 1, 0)
    last = model.prompts[-1]
    assert all(
        text in last
        for text in ("Buy milk.", "Plan first.", "Error:\nNo such file.", "later is available", "Hurry.", "old_str")
    )
    assert "billing" not in last


def test_a_conversation_keeps_its_history():
    async def talk(client, _):
        conversation = await client.conversations.create(items=[user("Remember 7.")])
        for question in ("First?", "Second?"):
            await client.responses.create(model="m", conversation=conversation.id, input=question)
        with pytest.raises(openai.BadRequestError, match="conversation names none"):
            await client.responses.create(model="m", conversation="conv_other", input="Third?")
        await client.responses.create(model="m", conversation={"id": conversation.id}, input="Third?")

    model = Qwen([ANSWER])
    model.serve(talk)
    assert all(text in model.prompts[-1] for text in ("Remember 7.", "First?", "Done.", "Second?", "Third?"))


def test_the_older_functions_are_called_and_answered():
    async def talk(client, _):
        messages = [user("List.")]
        (choice,) = (await client.chat.completions.create(model="m", messages=messages, functions=[FUNCTION])).choices
        assert (choice.finish_reason, choice.message.function_call.name) == ("function_call", "shell")
        messages += [choice.message.model_dump(), {"role": "function", "name": "shell", "content": "a.py"}]
        await client.chat.completions.create(model="m", messages=messages, functions=[FUNCTION])

    model = Qwen([calling(call("shell")), ANSWER])
    assert len(model.serve(talk).samples()) == 1
    assert "<tool_response>\na.py" in model.prompts[1]


def test_every_api_shows_the_model_the_schema_and_a_forced_choice():
    async def talk(client, other):
        named = {"name": "answer", "schema": {"type": "object", "title": "Verdict"}}
        await client.chat.completions.create(
            model="m",
            messages=[user("?")],
            response_format={"type": "json_schema", "json_schema": named},
            tools=[{"type": "function", "function": FUNCTION}],
            tool_choice={"type": "function", "function": {"name": "shell"}},
        )
        await client.responses.create(
            model="m",
            input="?",
            text={"format": {"type": "json_schema"} | named},
            tools=[{"type": "function"} | FUNCTION],
            tool_choice={"type": "function", "name": "shell"},
        )
        await other.messages.create(
            model="m",
            max_tokens=99,
            messages=[user("?")],
            output_config={"format": {"type": "json_schema", "schema": named["schema"]}},
            tools=[{"name": "shell", "description": "Runs.", "input_schema": SCHEMA}],
            tool_choice={"type": "tool", "name": "shell"},
        )

    model = Qwen([ANSWER])
    model.serve(talk)
    (prompt,) = set(model.prompts)
    assert '"title": "Verdict"' in prompt
    assert "Now call the tool shell." in prompt


def test_logprobs_one_call_variables_and_thinking():
    async def talk(client, _):
        ask = dict(model="m", messages=[user("?")], tools=[{"type": "function", "function": FUNCTION}])
        response = await client.chat.completions.create(logprobs=True, parallel_tool_calls=False, **ask)
        (choice,) = response.choices
        assert (len(choice.message.tool_calls), choice.message.content) == (1, None)
        assert choice.message.reasoning_content == "Look first."
        assert [entry.logprob for entry in choice.logprobs.content] == [-1.0] * response.usage.completion_tokens
        await client.chat.completions.create(extra_body={"chat_template_kwargs": {"enable_thinking": False}}, **ask)

    model = Qwen([calling(call("shell"), call("shell")), "Done."])
    model.serve(talk)
    assert [prompt.endswith("</think>\n\n") for prompt in model.prompts] == [False, True]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"top_logprobs": 3}, "top_logprobs"),
        ({"guided_regex": "a+"}, "guided_regex: the gateway cannot honour"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "never reads 'chat_template'"),
        ({"response_format": {"type": "grammar"}}, "no response format 'grammar'"),
        ({"tool_choice": "required"}, "tool_choice"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(fields, cause):
    async def talk(client, _):
        with pytest.raises(openai.BadRequestError, match=cause):
            await client.chat.completions.create(model="m", messages=[user("?")], extra_body=fields)
        await client.chat.completions.create(model="m", messages=[user("?")], seed=1, extra_body={"trace": 1})

    assert len(Qwen([ANSWER]).serve(talk, ignored_fields=["trace"]).turns) == 1


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_a_stream_has_begun_before_its_reply_is_sampled(api, monkeypatch):
    monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0.001)
    has_begun = asyncio.Event()

    async def reply(_):
        await has_begun.wait()
        await asyncio.sleep(0.01)  # for several signs of life
        return ANSWER

    async def talk(client, other):
        streams = {
            "chat": lambda: client.chat.completions.stream(model="m", messages=[user("?")]),
            "responses": lambda: client.responses.stream(model="m", input="?"),
            "messages": lambda: other.messages.stream(model="m", max_tokens=99, messages=[user("?")]),
        }
        async with streams[api]() as stream:
            has_begun.set()
            assert "Done." in "".join([repr(event) async for event in stream])

    assert len(Qwen(reply).serve(talk).turns) == 1
