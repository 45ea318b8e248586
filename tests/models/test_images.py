"""Vision-language models, against their own processor and forward."""

import base64
import io
import json
import re
from pathlib import Path

import pytest
import reference
import tiny
import torch
import transformers
from PIL import Image
from whole_runs import changed, column, notices, train

import skerry
from skerry.models.loading import ModelSpec, load_processor
from skerry.models.policy import Policy
from skerry.records import Feedback
from skerry.storage import episode_store
from skerry.training.trainer import Trainer

GAP = "train/train_rollout_logprob_abs_diff"


@pytest.fixture
def project(project, tmp_path, model_of):
    for colour in ("red", "blue"):
        Image.new("RGB", (40, 30), colour).save(tmp_path / f"{colour}.png")
    tasks(project, {"prompt": "What?", "image": "red.png"}, {"prompt": "What?", "image": "blue.png"})
    return changed(project, model=model_of("idefics3"), steps=1, data={"shuffle": False})


def tasks(project, *rows):
    Path(project["data"]["train"]).write_text("".join(json.dumps(row) + "\n" for row in rows))


def own_logprobs(folder, model, episode):
    """Of the first turn, by transformers' own processor and forward."""
    processor, turn = load_processor(ModelSpec(folder, vision={})), episode["turns"][0]
    digests = [part["digest"] for part in episode["messages"][0]["content"] if part["type"] == "image"]
    pictures = [Image.open(io.BytesIO(base64.b64decode(episode["images"][digest]))) for digest in digests]
    text = processor.apply_chat_template(episode["messages"][:1], add_generation_prompt=True)
    inputs = processor(text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt")
    count, sampled = inputs["input_ids"].shape[1], torch.tensor([turn["ids"]])
    assert count == len(turn["context"])
    for name in inputs.keys() & {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.cat(
            [inputs[name], sampled if name == "input_ids" else 0 * sampled + (name == "attention_mask")], 1
        )
    return model(**inputs).logits[0, count - 1 : -1].log_softmax(-1)[range(len(turn["ids"])), turn["ids"]]


@pytest.mark.parametrize("family", tiny.SEEING)
@pytest.mark.parametrize(("budget", "train_vision"), [(None, False), (1, True)])
@pytest.mark.usefixtures("short_prefixes")
def test_values_and_gradients_with_images_are_the_models_own(
    project, family, budget, train_vision, model_of, device, monkeypatch
):
    project["trainer"] = {"micro_batch_tokens": budget, "train_vision": train_vision}
    gradients, step = [], Trainer.optim_step

    def spy(trainer, *arguments):
        result = step(trainer, *arguments)
        gradients.append(reference.gradient_of(trainer.policy.model))
        return result

    monkeypatch.setattr(Trainer, "optim_step", spy)
    tasks(project, {"prompt": "What?", "image": "red.png"}, {"prompt": "What?", "images": ["blue.png", "red.png"]})
    run = train(
        project, model=model_of(family), device=device, rollout={"max_new_tokens": 4}, optimizer={"max_grad_norm": 1e9}
    )
    assert ("shares no prefixes" in notices(run)) == (family == "gemma3_vision")
    assert column(run, GAP)[0] < 1e-4
    model, episodes = tiny.plain(model_of(family)), list(skerry.episodes(run, tokens=True))
    for episode in episodes:
        logprobs = own_logprobs(model_of(family), model, episode)
        assert episode["turns"][0]["logprobs"] == pytest.approx(logprobs.tolist(), abs=1e-4)
        rewards = torch.tensor([other["reward"] for other in episodes if other["group"] == episode["group"]])
        advantage = (episode["reward"] - rewards.mean()) / (rewards.std() + 1e-6)
        (-advantage * logprobs.sum() / sum(other["action_tokens"] for other in episodes)).backward()
    expected = {
        n: g * (train_vision or not re.search("vision|visual|connector|projector", n))
        for n, g in reference.gradient_of(model).items()
    }
    assert reference.relative_error(gradients[0], expected) < 1e-4


@pytest.mark.parametrize("lora", [{}, {"rank": 4}], ids=["full", "lora"])
def test_the_engine_and_the_export_follow_a_tower_that_trains_through_a_resume(project, model_of, lora):
    folder = model_of("qwen3_vl")
    project = changed(project, model=folder, lora=lora, optimizer={"lr": 1e-2}, trainer={"train_vision": True})
    train(project, steps=2)
    run = train(project, steps=3)
    assert max(column(run, GAP)) < 1e-4
    before, after = (tiny.plain(path).model.visual.blocks[0].attn.qkv.weight for path in (folder, run / "model"))
    assert not before.equal(after)
    if lora:
        with pytest.raises(skerry.UsageError, match=r"trainer\.train_vision has changed"):
            train(project, steps=4, trainer={"train_vision": False})


def test_two_images_under_one_prompt_are_never_mixed_up_and_the_run_resumes_and_exports(project):
    train(project)
    run = train(project, steps=2)
    assert max(column(run, GAP)) < 1e-4
    red, blue = (group.episodes[0].turns[0].context for group in episode_store.read(run, "train", offsets(run)[:2]))
    assert len(red) == len(blue)
    assert red != blue
    assert transformers.AutoProcessor.from_pretrained(run / "model").chat_template == tiny.SEEING_CHATML


def test_an_image_that_all_prompts_share_is_prefilled_by_the_trainer(project, monkeypatch):
    prefixes, prefill = [], Policy.prefill
    monkeypatch.setattr("skerry.attention.shared_prefix.LEAST_PREFILL", 1)
    monkeypatch.setattr(Policy, "prefill", lambda *given: prefixes.append(given[1]) or prefill(*given))
    tasks(project, {"prompt": "What?", "image": "red.png"}, {"prompt": "Where?", "image": "red.png"})
    episode = next(iter(skerry.episodes(train(project), tokens=True)))
    assert prefixes[0].min() < 0
    expected = own_logprobs(project["model"], tiny.plain(project["model"]), episode)
    assert episode["turns"][0]["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


def offsets(run):
    return sorted(
        json.loads(line)["stored"]
        for line in (run / "events.jsonl").read_text().splitlines()
        if "group_settled" in line
    )


class Slides:
    def reset(self):
        self.colours = ["green", "white"]

    def step(self, action):
        if not self.colours:
            return Feedback(reward=sum(map(ord, action)) % 5, done=True)
        return Feedback([Image.new("RGB", (20, 20), self.colours.pop()), "And this?"])


@pytest.mark.parametrize("family", tiny.SEEING)
def test_observations_can_have_images(project, family, model_of):
    run = train(project | {"agent": {"env": Slides}}, model=model_of(family), debug=True)
    assert (column(run, "rollout/turns"), column(run, "rollout/num_training_samples")) == ([3], [8])
    assert {len(episode["images"]) for episode in skerry.episodes(run, tokens=True)} == {3}
    assert column(run, GAP)[0] < 1e-4


def test_an_image_that_is_missing_broken_or_cut_is_dropped_by_name(project, tmp_path):
    (tmp_path / "broken.png").write_text("not a picture")
    places = [{"role": "user", "content": [{"type": "image"}, {"type": "image"}]}]
    cut = [{"role": "user", "content": [{"type": "text", "text": "x" * 160}, {"type": "image", "image": "red.png"}]}]
    bad = [{"prompt": "?", "image": name} for name in ("missing.png", "broken.png")] + [
        {"prompt": places, "image": "red.png"}
    ]
    tasks(project, {"prompt": "?", "image": "red.png"}, *bad, {"prompt": cut}, {"prompt": "No image"})
    run = train(
        project, rollout={"max_context_tokens": 200, "group_size": 2, "groups_per_step": 6}, steps=None, epochs=1
    )
    assert skerry.audit(run)["episodes"]["dropped"] == {"vlm_media_unresolved": 6, "vlm_truncation": 2}
    assert skerry.audit(run)["groups"]["trained"] == 2


def test_images_for_a_text_model_are_refused_but_a_column_that_only_has_that_name_is_not(project, model_of):
    with pytest.raises(skerry.UsageError, match="not a vision-language model"):
        train(project, model=model_of("llama"))
    tasks(project, {"prompt": "Fix it.", "image": "python:3.11"})
    assert skerry.audit(train(project, model=model_of("llama")))["groups"]["trained"] == 2
