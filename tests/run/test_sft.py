"""`skerry sft`."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from puppet import Puppet, assistant, user
from templates import STYLES
from whole_runs import as_file, changed, column, low_share, notices, train, weights

import skerry
from skerry import cli
from skerry.chat.demonstrations import Demonstrator
from skerry.chat.format import ChatFormat
from skerry.chat.rendering import Renderer

CHAT = [user("Hi"), assistant("Hello"), user("Sum?"), assistant("Four")]


@pytest.fixture
def sft(project):
    def run(*rows, **changes):
        if rows:
            Path(project["data"]["train"]).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return skerry.sft(
            changed(changed(project, steps=1, sft={"batch_size": len(rows) or 4}, data={"shuffle": False}), **changes)
        )

    return run


def trained_text(run):
    episodes = skerry.episodes(run, tokens=True)
    return [[tiny.tokenizer().decode(turn["ids"]) for turn in episode["turns"]] for episode in episodes]


def test_only_replies_are_trained_in_chats_and_in_every_form_of_pair(sft):
    run = sft(
        {"messages": CHAT},
        {"prompt": "Hi", "completion": "Hello", "answer": "not this"},
        {"prompt": CHAT[:3], "completion": CHAT[3:]},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"prompt": "1 - 1?", "answer": 0},
        {"messages": [*CHAT[:2], user("Bye")]},
    )
    hello, four = "Hello<|end|>", "Four<|end|>"
    assert trained_text(run) == [[hello, four], [hello], [four], [hello, four], ["0<|end|>"], [hello]]
    assert skerry.audit(run)["episodes"] == {"started": 6, "trained": 6, "pending": 0, "dropped": {}}
    assert not {"rollout/episode_raw_reward", "rollout/staleness/mean"} & skerry.metrics(run)[0].keys()


def test_the_loss_and_its_gradient_are_transformers_own_on_labelled_chats(sft, project, device):
    chats = [CHAT, CHAT[:2], [user("Hi"), assistant("Help")]]
    run = sft(*({"messages": chat} for chat in chats), device=device, data={"eval": project["data"]["train"]})
    said = "{{ m.content }}<|end|>"
    marked = "{% generation %}" + said + "{% endgeneration %}"
    template = tiny.CHATML.replace(
        said + "\n", "{% if m.role == 'assistant' %}" + marked + "{% else %}" + said + "{% endif %}{{ '\n' }}"
    )
    given = tiny.tokenizer(template).apply_chat_template(
        chats, padding=True, return_assistant_tokens_mask=True, return_tensors="pt"
    )
    model, labels = (
        tiny.plain(project["model"]),
        given["input_ids"].masked_fill(given.pop("assistant_masks") == 0, -100),
    )
    loss = model(**given, labels=labels).loss
    loss.backward()
    assert column(run, "train/loss") + column(run, "eval/test-loss")[:1] == pytest.approx([loss.item()] * 2, rel=1e-4)
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert column(run, "train/grad_norm") == pytest.approx([norm.item()], rel=1e-4)
    assert column(run, "perf/shared_token_ratio")[0] > 0.2


@pytest.mark.parametrize("style", STYLES)
def test_each_reply_is_trained_once_in_the_context_that_a_session_would_give_it(style):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}]}
    chat = [
        user("Hi"),
        call,
        {"role": "tool", "content": "2"},
        assistant("<think>so</think>Two"),
        user("?"),
        assistant("Yes"),
    ]
    tools, puppet = [{"type": "function", "function": {"name": "add"}}], Puppet([], style)
    renderer = Renderer(puppet.tokenizer)
    episode = Demonstrator(ChatFormat(renderer), None).episode(chat, len(chat), tools)
    thought = "<think>\nso\n</think>\n\n" if style == "thinking" else "<think>so</think>"
    said = [STYLES[style].call % ("add", '{"a": 1}'), f"{thought}Two", "Yes"]
    assert [puppet.text(turn.ids) for turn in episode.turns] == [text + STYLES[style].end for text in said]
    for turn, index in zip(episode.turns, (1, 3, 5), strict=True):
        assert puppet.text(turn.context) == renderer.render(episode.messages[:index], tools)
    assert len(episode.samples()) == (2 if style == "thinking" else 1)  # that template drops it from the history


def test_thinking_that_the_template_drops_from_history_is_trained_on_a_branch():
    keeps_last = "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    renderer = Renderer(tiny.tokenizer(tiny.CHATML.replace("{{ m.content }}", keeps_last)))
    chat = [user("a"), assistant("<think>b</think>c"), user("d"), assistant("<think>e</think>f")]
    first, second = Demonstrator(ChatFormat(renderer), None).episode(chat, 4, ()).samples()
    assert [renderer.decode(sample.turns[0].ids) for sample in (first, second)] == [
        chat[1]["content"],
        chat[3]["content"],
    ]
    assert "think" not in renderer.decode(second.turns[0].context)


def test_a_template_that_writes_a_finished_chat_in_another_way_still_gives_only_the_reply():
    content = "{{ m.content | upper if add_generation_prompt else m.content }}"
    opened = "{{ '<think>' if m.reasoning else '</think>' if m.role == 'assistant' }}{{ m.reasoning }}"
    tokenizer = tiny.tokenizer(tiny.CHATML.replace("{{ m.content }}", opened + content))
    tokenizer.add_tokens(["<think>", "</think>"])
    chat = [*CHAT[:3], CHAT[3] | {"reasoning": "so "}]
    turns = Demonstrator(ChatFormat(Renderer(tokenizer)), None).episode(chat, 4, ()).turns
    assert [tokenizer.decode(turn.ids) for turn in turns] == ["Hello<|end|>", "<think>\nso\n</think>\n\nFour<|end|>"]


def test_a_tool_call_that_the_template_would_leave_out_is_refused(sft):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}
    with pytest.raises(skerry.UsageError, match="ignores tool calls"):
        sft({"messages": [user("Hi"), call]})


def test_a_model_without_a_template_learns_bare_text_and_its_end(sft, tmp_path):
    folder = tiny.save(tmp_path / "base", template=None)
    (episode,) = skerry.episodes(sft({"prompt": "1+1=", "completion": "2"}, model=folder), tokens=True)
    assert [(turn["context"], turn["ids"]) for turn in episode["turns"]] == [([tiny.BOS, *b"1+1="], [*b"2", tiny.EOS])]
    with pytest.raises(skerry.UsageError, match="no chat template"):
        sft({"messages": CHAT}, model=folder, output=str(tmp_path / "chats"))


def test_a_long_row_is_cut_without_an_invented_end_or_dropped_and_counted(sft):
    rows = [{"prompt": "x" * 50, "completion": "a"}, {"prompt": "Hi", "completion": "abcdefghijklmnopqrstuvwxyz"}]
    run = sft(*rows, sft={"batch_size": 1}, rollout={"max_context_tokens": 25})
    assert trained_text(run) == [[], ["abc"]]
    assert column(run, "rollout/dropped/prompt_too_long") == column(run, "rollout/truncated_ratio") == [1]
    assert "leaves no room" in notices(run)


@pytest.mark.parametrize("lora", [{}, {"rank": 8}], ids=["full", "lora"])
def test_the_model_learns_the_replies_and_a_resumed_run_ends_the_same(sft, project, tmp_path, lora):
    rows = [{"prompt": letter, "answer": letter * 2} for letter in "abcd"]
    settings = {"optimizer": {"lr": 1e-2}, "lora": lora, "data": {"eval": project["data"]["train"]}}
    sft(*rows, steps=30, **settings)
    run, unbroken = sft(*rows, steps=60, **settings), sft(*rows, steps=60, output=str(tmp_path / "whole"), **settings)
    assert weights(run) == weights(unbroken)
    first, *_, last = column(run, "eval/test-loss")
    assert last < first / 2
    scored = changed(project, model=str(run / "model"), agent={"reward": "exact"}, data=settings["data"], debug=True)
    if not lora:  # an adapter cannot get this far under a random, frozen head
        assert skerry.evaluate(scored)["eval/test"] == 1
    with pytest.raises(skerry.UsageError, match="command has changed"):
        train(project, steps=61)


def test_a_runs_best_episodes_are_trained_token_for_token(sft, project, tmp_path, capsys):
    first = train(
        project,
        output=str(tmp_path / "first"),
        agent={"reward": low_share},
        debug=True,
        rollout={"group_size": 16, "stop_ids": list(range(30))},
    )
    episodes = list(skerry.episodes(first, tokens=True))
    best = [e["turns"][0] for e in episodes if e["reward"] >= 0.25 and not e["truncated"]]
    assert 0 < len(best) < len(episodes) / 2
    run = sft(data={"train": str(first)}, sft={"min_reward": 0.25, "batch_size": len(best)})
    trained = [e["turns"][0] for e in skerry.episodes(run, tokens=True)]
    assert sorted((t["context"], t["ids"]) for t in trained) == sorted((t["context"], t["ids"]) for t in best)
    with pytest.raises(skerry.UsageError, match=r"no episode with a success of at least 1\. The best has 0\."):
        sft(data={"train": str(first)}, output=str(tmp_path / "none"))
    other = tiny.save(tmp_path / "other", vocab_size=300)
    tiny.tokenizer(merges=[("a", "b")]).save_pretrained(other)
    with pytest.raises(skerry.UsageError, match="another vocabulary"):
        sft(model=other, data={"train": str(first)}, sft={"min_reward": 0.25}, output=str(tmp_path / "none"))
    capsys.readouterr()
    cli.main(["episodes", str(first)])
    Path(project["data"]["train"]).write_text(capsys.readouterr().out)
    del project["steps"]
    assert (
        cli.main(["sft", as_file(project, model=other, output=str(tmp_path / "text"), sft={"min_reward": 0.25})]) == 0
    )
    assert sum(column(tmp_path / "text", "rollout/num_episodes")) == sum(e["reward"] >= 0.25 for e in episodes)


def test_a_reply_to_an_image_is_trained(sft, model_of, tmp_path):
    from PIL import Image

    for colour in ("red", "blue"):
        Image.new("RGB", (8, 8), colour).save(tmp_path / f"{colour}.png")
    rows = [{"prompt": "Colour?", "image": f"{colour}.png", "completion": colour[0]} for colour in ("red", "blue")]
    losses = column(sft(*rows, model=model_of("idefics3"), steps=40, optimizer={"lr": 1e-2}), "train/loss")
    assert losses[-1] < 0.2  # blind, it could not get below log(2) / 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a"}, 'no chat in "messages" and no column "prompt"'),
        ({"prompt": "a", "response": "b"}, 'Set sft.completion = "response"'),
        ({"prompt": "a", "completion": None}, "not null"),
        ({"prompt": "a", "completion": " "}, "is empty"),
        ({"messages": "a"}, "must be a list of messages"),
        ({"messages": [{"speaker": "human", "text": "a"}]}, 'no "role"'),
        ({"prompt": "a", "answer": ["b", "c"]}, "is a list of values"),
        ({"messages": CHAT[:1]}, "nothing would be trained"),
        ({"messages": CHAT[1:]}, "starts with the assistant"),
        ({"messages": CHAT, "tools": "add"}, "list of schemas"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(sft, row, message):
    with pytest.raises(skerry.UsageError, match=f"train.jsonl, line 2: .*{message}"):
        sft({"messages": CHAT}, row)
