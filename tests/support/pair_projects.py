"""The model, the tasks and the settings of a case of `pairs.py`."""

import json

import datasets
import tiny
import torch
import transformers
from pair_agents import odd_values
from pairs import AGENTS, features_of
from PIL import Image
from whole_runs import changed

GROUPS_PER_STEP = 2
TASKS = 12  # at most two of them flat, so five steps or six
ISLAND_TASKS = 120  # a pool never runs out of tasks, so it gets enough to stay in the first epoch
HELD_OUT = [200, 201]
VOCAB = 320
QUANTIZABLE = {"hidden_size": 64, "intermediate_size": 64}  # smaller matrices stay as they are
TEMPLATE = (
    "{{ bos_token }}{{ motto }}{% for tool in tools or [] %}{{ tool.function.name }}\n{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endif %}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def write_project(folder, case):
    """Writes the files, and returns the settings."""
    settings = {
        "model": _save_model(folder / "base", case),
        "output": str(folder / "run"),
        "device": "cpu",
        "precision": "fp32",
        "data": _write_data(folder, case),
        "agent": {
            "reward": [f"{AGENTS}:rank", f"{AGENTS}:check_columns"],
            "max_turns": 3,
            "workers": 1,
            "max_processes": 2,
        },
        "rollout": {"groups_per_step": GROUPS_PER_STEP, "group_size": 2, "max_new_tokens": 4},
        "optimizer": {"lr": 1e-3},
        "checkpoint": {"every": 2},
    }
    for feature in features_of(case):
        settings = changed(settings, **feature.settings)
    if {"lora", "little_memory"} <= case:
        settings = changed(settings, lora={"base": "4bit", "experts": "frozen_router" in case})
    return settings


def task_ids(case):
    return range(ISLAND_TASKS if "islands" in case else TASKS)


def is_flat(task_id, case):
    """Whether all episodes of the task score the same, so that dynamic sampling drops it."""
    return "dynamic_sampling" in case and task_id % 6 == 1


def _write_data(folder, case):
    ids = task_ids(case)
    if "mix" in case:
        # The weights are as the sizes, so one epoch of the mix is one epoch of each source.
        third = len(ids) // 3
        train = [
            {"path": _write_tasks(folder / "small", ids[:third], case), "weight": 1},
            {"path": _write_tasks(folder / "large", ids[third:], case), "weight": 2},
        ]
    else:
        train = _write_tasks(folder / "train", ids, case)
    if "evaluation" in case:
        return {"train": train, "eval": _write_tasks(folder / "held_out", HELD_OUT, case)}
    return {"train": train}


def _write_tasks(stem, ids, case):
    rows = [_row(task_id, case, stem.parent) for task_id in ids]
    if "odd_columns" in case:
        datasets.Dataset.from_list(rows).save_to_disk(stem)
        return str(stem)
    path = stem.with_suffix(".jsonl")
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def _row(task_id, case, folder):
    row = {
        "id": task_id,
        "prompt": f"Task {task_id}",
        "is_flat": is_flat(task_id, case),
        "is_held_out": task_id in HELD_OUT,
        "has_odd_columns": "odd_columns" in case,
    }
    if "messy_chats" in case:
        chat = [{"from": "Human", "value": row["prompt"]}, {"from": "gpt", "value": "So"}]
        row |= {"prompt": json.dumps(chat), "system": "Be brief.", "chat_template_kwargs": '{"motto": "Go."}'}
    picture = Image.new("RGB", (16, 16), (task_id, 0, 0))
    if "odd_columns" in case:
        row |= odd_values(task_id) | {"thumbnail": picture}
    if "images" in case and "odd_columns" in case:
        row["image"] = picture
    elif "images" in case:
        row["image"] = str(folder / f"{task_id}.png")
        picture.save(row["image"])
    return row


def _save_model(folder, case):
    has_experts = "frozen_router" in case
    family = {
        (False, False): "llama",
        (False, True): "qwen2_moe",
        (True, False): "qwen3_5",
        (True, True): "qwen3_next",
    }["hybrid" in case, has_experts]
    sizes = {"vocab_size": VOCAB} | (QUANTIZABLE if "little_memory" in case else {})

    if "images" in case:
        is_usual = family == "llama" and "little_memory" not in case
        tiny.save(folder, "gemma3_vision" if is_usual else "idefics3")
        if not is_usual:
            _replace_decoder(folder, family, sizes)
        processor = transformers.AutoProcessor.from_pretrained(folder)
        processor.chat_template = TEMPLATE
        _add_tool_calls(processor.tokenizer)
        processor.save_pretrained(folder)
    else:
        tiny.save(folder, family, **sizes)
        tokenizer = tiny.tokenizer(TEMPLATE)
        _add_tool_calls(tokenizer)
        tokenizer.save_pretrained(folder)
    return str(folder)


def _replace_decoder(folder, family, sizes):
    """Puts another family in place of a vision-language model's decoder."""
    model_type, own = tiny.FAMILIES[family]
    config = transformers.AutoConfig.from_pretrained(folder)
    config.text_config = transformers.AutoConfig.for_model(model_type, **tiny.COMMON | own | sizes)
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)


def _add_tool_calls(tokenizer):
    """Each spare id becomes a whole tool call, so that a random model calls the tool in about half of its turns."""
    calls = [{"name": "look", "arguments": {"place": place}} for place in range(VOCAB - len(tokenizer))]
    tokenizer.add_tokens([f"<tool_call>{json.dumps(call)}</tool_call>" for call in calls])
