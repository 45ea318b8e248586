"""One tool loop on each real client. Nothing here is Skerry's but the URL and the key."""

import json

import anthropic
import openai

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}


def opening():
    return [{"role": "user", "content": "Double 21."}]


async def on_chat(session, stream):
    client, messages = openai.AsyncOpenAI(base_url=session.base_url, api_key=session.api_key), opening()
    ask = {
        "model": session.model,
        "tools": [{"type": "function", "function": {"name": "double", "parameters": SCHEMA}}],
    }
    while True:
        if stream:
            async with client.chat.completions.stream(
                messages=messages, stream_options={"include_usage": True}, **ask
            ) as chunks:
                await chunks.until_done()
                reply = chunks.current_completion_snapshot
        else:
            reply = await client.chat.completions.create(messages=messages, **ask)
        message = reply.choices[0].message
        if not message.tool_calls:
            return message.content, reply.usage.completion_tokens
        messages.append(message)
        for call in message.tool_calls:
            result = 2 * json.loads(call.function.arguments)["a"]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})


async def on_responses(session, stream):
    client, items = openai.AsyncOpenAI(base_url=session.base_url, api_key=session.api_key), opening()
    ask = {"model": session.model, "tools": [{"type": "function", "name": "double", "parameters": SCHEMA}]}
    while True:
        if stream:
            async with client.responses.stream(input=items, **ask) as events:
                reply = await events.get_final_response()
        else:
            reply = await client.responses.create(input=items, **ask)
        if not (calls := [item for item in reply.output if item.type == "function_call"]):
            return reply.output_text, reply.usage.output_tokens
        items += reply.output
        for call in calls:
            result = 2 * json.loads(call.arguments)["a"]
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": str(result)})


async def on_messages(session, stream):
    client, messages = anthropic.AsyncAnthropic(base_url=session.anthropic_url, api_key=session.api_key), opening()
    ask = {"model": session.model, "max_tokens": 500, "tools": [{"name": "double", "input_schema": SCHEMA}]}
    while True:
        if stream:
            async with client.messages.stream(messages=messages, **ask) as events:
                reply = await events.get_final_message()
        else:
            reply = await client.messages.create(messages=messages, **ask)
        if reply.stop_reason != "tool_use":
            return reply.content[0].text, reply.usage.output_tokens
        calls = [block for block in reply.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": str(2 * c.input["a"])} for c in calls]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


async def on_agents_sdk(session, stream):
    import agents

    agents.set_tracing_disabled(True)

    @agents.function_tool
    def double(a: int) -> int:
        return 2 * a

    client = openai.AsyncOpenAI(base_url=session.base_url, api_key=session.api_key)
    agent = agents.Agent(
        "doubler", instructions="Use tools.", tools=[double], model=agents.OpenAIResponsesModel(session.model, client)
    )
    if stream:
        result = agents.Runner.run_streamed(agent, "Double 21.")
        async for _ in result.stream_events():
            pass
    else:
        result = await agents.Runner.run(agent, "Double 21.")
    return result.final_output, result.raw_responses[-1].usage.output_tokens


async def solve(session, client, stream):
    text, tokens = await globals()[client](session, stream)
    return {"reward": int(text[-1]) % 4 + tokens / 100, "text": text, "tokens": tokens}
