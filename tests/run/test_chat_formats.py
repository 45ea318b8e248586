"""Whole runs of models with real chat templates, on rows as people have them."""

import base64
import io
import json
from pathlib import Path

import fixed_replies
import pytest
import real_templates
import tiny
import torch
import transformers
from PIL import Image
from puppet import assistant, user

import skerry

CALL = '{"name": "shout", "arguments": {}}'
SHOUT = {"name": "shout", "description": "Shouts.", "parameters": {"type": "object", "properties": {}}}
HARMONY = ["<|channel|>analysis<|message|>", "Not 5.", "<|end|>", "<|start|>assistant<|channel|>final<|message|>", "4"]
REPLIES = {
    "qwen3": ["\n", "<think>Not 5.", "</think>", "4", "<|im_end|>"],
    "qwen3_5_think": ["\n", "Not 5.", "</think>", "4", "<|im_end|>"],
    "deepseek_r1_distill": ["\n", "Not 5.", "</think>", "4", "<|eos|>"],
    "gptoss": ["t", *HARMONY, "<|return|>"],
}


def played(command, project, rows, **settings):
    """The episodes of one step, with their tokens."""
    small = {"rollout": {"groups_per_step": len(rows), "group_size": 2, "max_new_tokens": 12}}
    data = {"train": rows, "shuffle": False} | settings.pop("data", {})
    command(project | small | {"steps": 1, "debug": True, "sft": {"batch_size": len(rows)}, "data": data} | settings)
    return list(skerry.episodes(settings.get("output", project["output"]), tokens=True))


def texts(model, episode):
    words = transformers.AutoTokenizer.from_pretrained(model)
    return [(words.decode(turn["context"]), words.decode(turn["ids"])) for turn in episode["turns"]]


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return fixed_replies.save(tmp_path_factory.mktemp("qwen3"), "qwen3", [REPLIES["qwen3"]])


@pytest.mark.parametrize("template", REPLIES)
def test_exact_pays_the_answer_after_thinking_and_a_reward_gets_each_part(template, project, tmp_path):
    def parts(completion, reasoning, content):
        return {"reward": 0, "given": [completion, reasoning, content]}

    model = fixed_replies.save(tmp_path / "model", template, [REPLIES[template]])
    rows = [{"prompt": "Add.", "answer": "4"}, {"prompt": "Add.", "answer": "5"}]
    episodes = played(skerry.train, project, rows, model=model, agent={"reward": ["exact", parts]})
    assert sorted(episode["reward"] for episode in episodes) == [0, 0, 1, 1]
    assert episodes[0]["info"]["given"] == ["".join(REPLIES[template][1:-1]), "Not 5.", "4"]


@pytest.mark.parametrize("is_thought", [True, False])
def test_a_call_within_thinking_is_not_run(is_thought, project, tmp_path):
    ran = []

    def shout() -> str:
        """Shouts."""
        ran.append(True)
        return "Done."

    call = ["<tool_call>", CALL, "</tool_call>"]
    pieces = [*call, "</think>"] if is_thought else ["</think>", *call]
    model = fixed_replies.save(tmp_path / "model", "qwen3", [["\n", "<think>", *pieces, "<|im_end|>"]])
    agent = {"reward": "exact", "tools": [shout], "max_turns": 1}
    played(skerry.train, project, [{"prompt": "Go.", "answer": "4"}], model=model, agent=agent)
    assert len(ran) == (0 if is_thought else 2)


def test_after_sft_on_a_base_model_replies_stop_in_rl_and_in_transformers(project, tmp_path):
    words = real_templates.tokenizer("qwen2_5_base")
    base = tiny.save(tmp_path / "base", vocab_size=len(words), eos_token_id=words.eos_token_id)
    words.save_pretrained(base)
    rows = [{"prompt": "Go.", "answer": "Yes"}]
    skerry.sft(
        project
        | {"model": base, "steps": 40, "data": {"train": rows}, "optimizer": {"lr": 1e-2}, "sft": {"batch_size": 1}}
    )
    warm = str(Path(project["output"], "model"))

    rollout = {"groups_per_step": 1, "group_size": 2, "max_new_tokens": 12, "temperature": 0.05}
    episodes = played(skerry.train, project, rows, model=warm, output=str(tmp_path / "rl"), rollout=rollout)
    assert [texts(warm, episode)[0][1] for episode in episodes] == ["Yes<|im_end|>"] * 2

    prompt = words.apply_chat_template([user("Go.")], add_generation_prompt=True, return_tensors="pt")
    with torch.no_grad():
        output = tiny.plain(warm).generate(**prompt, max_new_tokens=12, do_sample=False)
    assert words.decode(output[0, prompt["input_ids"].shape[1] :]) == "Yes<|im_end|>"


def test_sft_reads_the_same_chat_in_every_form(qwen3, project):
    reply = "<think>\nSo.\n</think>\n\nYes"
    prompt = "<|im_start|>user\nGo.<|im_end|>\n<|im_start|>assistant\n"
    sharegpt = [{"from": "human", "value": "Go."}, {"from": "gpt", "value": reply}]
    rows = [
        {"messages": [user("Go."), assistant("Yes") | {"reasoning_content": "So."}]},
        {"messages": [{"role": "USER", "content": "Go."}, {"role": "Assistant", "content": "<think>So.</think>Yes"}]},
        {"conversations": sharegpt},
        {"messages": json.dumps(sharegpt)},
        {"prompt": prompt, "completion": reply},
        {"text": f"{prompt}{reply}<|im_end|>\n"},
        {"prompt": "Go.", "completion": f"{reply}<|im_end|>\n"},
        {"prompt": "Go.", "completion": f"{reply}<|eos|>"},
        {
            "messages": [
                user("Go."),
                assistant([{"type": "thinking", "thinking": "So."}, {"type": "text", "text": "Yes"}]),
            ]
        },
        {"messages": "[{'content': 'Go.', 'role': 'user'}\n " + repr(assistant(reply)) + "]"},  # by Dataset.to_csv
    ]
    episodes = played(skerry.sft, project, rows, model=qwen3)
    assert [texts(qwen3, episode) for episode in episodes] == [[(prompt, f"{reply}<|im_end|>")]] * len(rows)


NO_THOUGHT = "<think>\n\n</think>\n\n"
ABOUT_TAGS = "Put it between <think> and </think> tags."


@pytest.mark.parametrize(
    ("row", "trained"),
    [
        ({"prompt": "How?", "completion": ABOUT_TAGS}, [NO_THOUGHT + ABOUT_TAGS]),
        (
            {"prompt": "How?", "completion": f"<think>So.</think>{ABOUT_TAGS}"},
            [f"<think>\nSo.\n</think>\n\n{ABOUT_TAGS}"],
        ),
        ({"messages": [user("A"), assistant("No") | {"weight": 0}, user("B"), assistant("Yes")]}, [NO_THOUGHT + "Yes"]),
        ({"prompt": [user("Add."), assistant("It is")], "completion": " 4."}, [" 4."]),
        ({"prompt": [user("Add."), assistant("<think>\nSo")], "completion": " 4.</think>4"}, [" 4.\n</think>\n\n4"]),
        (
            {"messages": [user("Go."), assistant(None) | {"function_call": {"name": "shout", "arguments": "{}"}}]},
            [f"{NO_THOUGHT}<tool_call>\n{CALL}\n</tool_call>"],
        ),
        ({"prompt": "Add.", "completion": "<think>It was cut o"}, []),
    ],
)
def test_sft_trains_what_a_row_means(row, trained, qwen3, project):
    rows = [{"prompt": "First.", "completion": "Yes"}, row]
    episodes = played(skerry.sft, project, rows, model=qwen3)
    (episode,) = [episode for episode in episodes if episode["messages"][:1] != [user("First.")]]
    assert [reply for _, reply in texts(qwen3, episode)] == [f"{text}<|im_end|>" for text in trained]


@pytest.mark.parametrize(
    ("prefill", "added", "reward"),
    [
        ("So: <answer>", "4</answer> I took 3 steps.", 1),
        ("$\\boxed{", "4}$, in 3 steps.", 1),
        ("The answer is", " 4. I took 3 steps.", 1),
        ("The answer is", " 5. I took 4 steps.", 0),
        ("The answer is 4.", " Good luck.", 0),
    ],
)
def test_a_prefill_may_open_the_answer_but_not_give_it(prefill, added, reward, project, tmp_path):
    model = fixed_replies.save(tmp_path / "model", "qwen3", [[prefill[-1], added, "<|im_end|>"]])
    rows = [{"prompt": [user("Add."), assistant(prefill)], "answer": "4"}]
    episodes = played(skerry.train, project, rows, model=model, agent={"reward": ["math", "exact"]})
    assert [episode["messages"][-1]["content"] for episode in episodes] == [prefill + added] * 2
    assert [episode["reward"] for episode in episodes] == [2 * reward] * 2


def test_a_sharegpt_prompt_has_its_rows_system_prompt_and_an_empty_last_turn_changes_nothing(qwen3, project):
    rows = [
        {"prompt": [{"from": "human", "value": "Go."}], "system": "Be brief.", "answer": "4"},
        {"prompt": [{"role": "system", "content": "Be brief."}, user("Go."), assistant("")], "answer": "4"},
    ]
    prompts = {texts(qwen3, episode)[0][0] for episode in played(skerry.train, project, rows, model=qwen3)}
    assert prompts == {
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nGo.<|im_end|>\n<|im_start|>assistant\n"
    }


@pytest.mark.parametrize("command", [skerry.train, skerry.sft])
def test_a_row_brings_its_own_tools_and_variables(command, qwen3, project):
    rows = [
        {"prompt": "A", "answer": "4", "tools": json.dumps([SHOUT]), "chat_template_kwargs": None},
        {"prompt": "B", "answer": "4", "tools": None, "chat_template_kwargs": '{"enable_thinking": false}'},
    ]
    episodes = played(command, project, rows, model=qwen3, agent={"reward": "exact"})
    prompts = {episode["messages"][0]["content"]: texts(qwen3, episode)[0][0] for episode in episodes}
    assert ["Shouts." in prompts[name] for name in "AB"] == [True, False]
    assert [prompts[name].endswith("</think>\n\n") for name in "AB"] == [False, True]


@pytest.mark.parametrize(
    ("row", "settings", "cause"),
    [
        ({}, {"chat_template_kwargs": {"enable_think": False}}, "never reads 'enable_think'.*enable_thinking"),
        ({"chat_template_kwargs": {"effort": "low"}}, {}, "never reads 'effort'"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, {}, "without quotes"),
        ({"prompt": "<|user|>\nGo.<|end|>\n<|assistant|>\n"}, {}, "another model's template"),
        ({"chat_template_kwargs": "off"}, {}, "must be a JSON object"),
        ({"prompt": [{"role": "narrator", "content": "Once."}, user("Go.")]}, {}, "leaves out .*'narrator'"),
    ],
)
def test_what_the_template_would_ignore_is_refused_by_name(row, settings, cause, qwen3, project):
    with pytest.raises(skerry.UsageError, match=cause):
        played(skerry.train, project, [{"prompt": "Go.", "answer": "4"} | row], model=qwen3, **settings)


def test_verls_image_markers_and_cells(project, model_of, tmp_path):
    file = io.BytesIO()
    Image.new("RGB", (16, 16), "red").save(file, "PNG")
    (tmp_path / "red.png").write_bytes(file.getvalue())
    cells = [
        {"bytes": file.getvalue()},
        {"bytes": base64.b64encode(file.getvalue()).decode(), "path": None},
        {"image": f"file://{tmp_path / 'red.png'}"},
    ]
    rows = [{"prompt": [user("See <image> here.")], "images": [cell], "answer": "4"} for cell in cells]
    episodes = played(skerry.train, project, rows, model=model_of("idefics3"))
    (content,) = {json.dumps(episode["messages"][0]["content"]) for episode in episodes}
    assert len(episodes) == 6
    assert [part.get("text", part["type"]) for part in json.loads(content)] == ["See ", "image", " here."]


def test_trls_rewards_get_messages_for_a_prompt_of_text_if_they_need_them(qwen3, project):
    def for_text(completions, **_):
        return [float(completion.endswith("4")) for completion in completions]

    def for_chats(prompts, completions, **_):
        return [float(prompt[0]["content"] == "Go.") for prompt in prompts]

    agent = {"reward": [for_text, for_chats, "trl.rewards:think_format_reward"]}
    episodes = played(skerry.train, project, [{"prompt": "Go."}] * 2, model=qwen3, agent=agent, debug=False)
    assert [episode["reward"] for episode in episodes] == [3] * 4


ENVIRONMENT = '''
import threading


class Tally:
    def __init__(self, points):
        self.points = points


class Counter:
    def reset(self, answer):
        self.lock = threading.Lock()
        self.tally = Tally(answer)

    def add(self) -> str:
        """Adds."""

    def close(self):
        self.tally = None

    @property
    def score(self):
        return self.tally.points


def named(environments, **kwargs):
    return [environment.score for environment in environments]


def looked_up(completions, **kwargs):
    return [10 * environment.tally.points for environment in kwargs["environments"]]
'''


def test_trls_rewards_get_the_environments_as_the_episodes_left_them(qwen3, project, tmp_path):
    file = tmp_path / "counter.py"
    file.write_text(ENVIRONMENT)
    agent = {"env": f"{file}:Counter", "reward": [f"{file}:named", f"{file}:looked_up"]}
    rows = [{"prompt": "Go.", "answer": 1}, {"prompt": "Go.", "answer": 2}]
    episodes = played(skerry.train, project, rows, model=qwen3, agent=agent, debug=False)
    assert sorted(episode["reward"] for episode in episodes) == [11, 11, 22, 22]
