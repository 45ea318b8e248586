"""From messages to tokens, in each style of template."""

import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from puppet import Puppet, assistant, contents, user
from reference import build_batch
from templates import STYLES, TAGGED

from skerry.agents.session import Session
from skerry.records import Episode, Group, Task, Turn
from skerry.storage import episode_store
from skerry.telemetry.episode_metrics import UsableEpisodes, reward_metrics

styles = pytest.mark.parametrize("style", STYLES)


def with_tools(puppet, **settings):
    def add(a: int, b: int = 0):
        """Add two numbers."""
        return a + b

    def dump():
        return "word " * 10_000

    return puppet.episode(tools=[add, dump], reward="exact", debug=True, **settings)


def chat(puppet, *conversations):
    async def main():
        session = Session(puppet.sampler(), 0, 0)
        for messages in conversations:
            await session.chat(messages)
        return session.episode

    return asyncio.run(main())


def assert_each_turn_is_in_one_sample_in_its_own_context(episode):
    samples = episode.samples()
    assert sorted(id(turn) for sample in samples for turn in sample.turns) == sorted(map(id, episode.turns))
    for sample in samples:
        assert all(sample.ids[: len(t.context) + len(t.ids)] == t.context + t.ids for t in sample.turns)


@styles
@pytest.mark.parametrize("arguments", ['{"a": 1, "b": 2}', '{ "b":2,"a":1 }'], ids=["as the template", "otherwise"])
def test_sampled_ids_stay_after_a_tool_turn(style, arguments):
    puppet = Puppet([STYLES[style].call % ("ab", arguments), "done"], style)
    first, second = with_tools(puppet).turns
    assert puppet.tokenizer.encode("ab", add_special_tokens=False) != list(b"ab")
    assert second.context[: len(first.context) + len(first.ids)] == first.context + first.ids


@styles
@pytest.mark.parametrize("reply", ["ab", "  ab \n", "", "ab" * 200], ids=["plain", "to be trimmed", "empty", "cut off"])
def test_sampled_ids_stay_whatever_the_template_does_to_the_text(style, reply):
    puppet = Puppet([reply], style)
    episode = chat(puppet, [user("1")], [user("1"), assistant(reply[:200]), user("2")])
    assert (len(episode.samples()), episode.branches) == (1, [])
    assert puppet.text(episode.turns[1].context).count(reply[:200] + puppet.style.end) >= 1


@styles
def test_a_tool_loop_has_the_ids_of_a_full_render_and_trains_only_what_was_sampled(style):
    puppet = Puppet([STYLES[style].call % ("add", '{"a": 1, "b": 2}'), "It is 3."], style)
    episode = with_tools(puppet)
    (sample,), last = episode.samples(), episode.turns[-1]
    tools = [{"function": json.loads(text)} for text in tool_texts(puppet.text(last.context))]
    whole = puppet.tokenizer.apply_chat_template(episode.messages[:-1], tools=tools, add_generation_prompt=True)
    assert (last.context, contents(episode, "tool")) == (whole["input_ids"], ["3"])
    assert [puppet.text(turn.ids) for turn in sample.turns] == [reply + puppet.style.end for reply in puppet.replies]


def tool_texts(rendered):
    for after in rendered.split("Tool: ")[1:]:
        yield after[: json.JSONDecoder().raw_decode(after)[1]]


@styles
def test_each_token_is_trained_once_in_the_context_that_the_template_gives(style):
    puppet, thought = Puppet(["<think>hm</think>Yes."], style), assistant("<think>hm</think>Yes.")
    chats = [[user("1")], [user("1"), thought, user("2")], [user("1"), thought, user("2"), thought, user("3")]]
    episode = chat(puppet, *chats)
    for turn, messages in zip(episode.turns, chats, strict=True):
        assert turn.context == puppet.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert len(episode.samples()) == (3 if style == "thinking" else 1)
    assert_each_turn_is_in_one_sample_in_its_own_context(episode)


@styles
def test_a_summary_a_retry_and_an_edit_start_branches_and_an_old_branch_can_go_on(style):
    start = [user("1"), assistant("ab"), user("2")]
    edited = [user("1"), assistant("no"), user("2")]
    episode = chat(Puppet(["ab"], style), start[:1], start, [user("Summary")], start[:1], edited, [*start, *start[1:]])
    assert [len(sample.turns) for sample in episode.samples()] == [3, 1, 1, 1]
    assert episode.branches[:2] == [[*start, assistant("ab")], [user("Summary"), assistant("ab")]]
    assert_each_turn_is_in_one_sample_in_its_own_context(episode)


@styles
@pytest.mark.parametrize(
    ("name", "arguments", "cut", "shown"),
    [
        ("add", '{"a": 1}', 30, "not valid JSON"),
        ("add", "[1, 2]", None, "arguments must be a JSON object"),
        ("subtract", "{}", None, "there is no tool 'subtract'. The tools are: add, dump."),
        ("add", '{"a": "one"}', None, "a: Input should be a valid integer"),
        ("dump", "{}", None, "[cut: 47,952 more characters]"),
    ],
)
def test_a_bad_call_or_a_huge_result_reaches_the_model_as_short_text(style, name, arguments, cut, shown):
    episode = with_tools(Puppet([(STYLES[style].call % (name, arguments))[:cut], "Sorry."], style))
    (observation,) = contents(episode, "tool")
    assert shown in observation
    assert len(observation) < (2100 if name == "dump" else 120)
    assert (len(episode.turns), len(episode.samples()), episode.reward) == (2, 1, 0)


def test_the_tokenizers_own_response_parsing_is_used_for_calls_in_an_unknown_form():
    puppet = Puppet(['<plan>hm</plan>CALL add {"a": 4}!', "done"])
    written = "{% for c in m.tool_calls or [] %}"
    written += "CALL {{ c.function.name }} {{ c.function.arguments | tojson }}!{% endfor %}"
    puppet.tokenizer.chat_template = puppet.tokenizer.chat_template.replace(TAGGED, written)
    call = {"open_pattern": r"CALL (?P<name>\w+) ", "close": "!", "repeats": True, "content": "json"}
    call["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"reasoning_content": {"open": "<plan>", "close": "</plan>"}, "tool_calls": call, "content": {}}
    puppet.tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    episode = with_tools(puppet)
    assert (contents(episode, "tool"), episode.messages[1]["content"]) == (["4"], "<think>\nhm\n</think>\n\n")


def test_other_tags_for_calls_are_a_setting():
    puppet = Puppet(['[[{"name": "add", "arguments": {"a": 4}}]] [[{"name": "add", "arguments": {"a": 5}}]]', "done"])
    assert contents(with_tools(puppet, tool_call_tags=["[[", "]]"]), "tool") == ["4", "5"]


@styles
def test_tokenizing_twenty_turns_follows_the_distinct_text(style, monkeypatch):
    puppet, encoded = Puppet(["<think>hm</think>" + "y" * 100], style), []
    encode = puppet.tokenizer.encode
    monkeypatch.setattr(puppet.tokenizer, "encode", lambda text, **k: encoded.append(len(text)) or encode(text, **k))
    messages = [message for n in range(20) for message in (user(f"{n} " + "x" * 300), assistant(puppet.replies[0]))]
    episode = chat(puppet, *(messages[:count] for count in range(1, 40, 2)))
    assert sum(encoded) < 1.2 * len(puppet.text(episode.turns[-1].context))


@settings(max_examples=50)
@given(st.data())
def test_splitting_an_episode_into_more_samples_changes_no_baseline_weight_or_metric(data):
    lengths = data.draw(st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=5), min_size=2, max_size=5))
    rewards = data.draw(st.lists(st.sampled_from([0.0, 0.3, 1.0]), min_size=len(lengths), max_size=len(lengths)))

    def measured(splits):
        episodes = [Episode(reward=reward, success=reward) for reward in rewards]
        for episode, sizes in zip(episodes, lengths, strict=True):
            context = [0]
            for number, size in enumerate(sizes, 1):
                context = [number] if splits() else context
                episode.turns.append(Turn(context, [9] * size, [-1.0] * size, [0] * size, "stop"))
                context = context + [9] * size
        group = Group("0.0", Task(0, {}, ""), 0, 0, episodes)
        row = reward_metrics(UsableEpisodes([episode_store.summarize(group)]), 1.0)
        del row["rollout/raw_reward"]  # the one figure that is defined over samples
        batches = [build_batch([group], aggregation=name) for name in ("token", "episode", "constant")]
        return row, [(batch.signal.tolist(), batch.weights.tolist()) for batch in batches]

    assert measured(lambda: data.draw(st.booleans())) == measured(lambda: False)
