"""An export loads where the original loaded."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import skerry

IDS = torch.tensor([[5, 9, 200, 31, 7, 64]])
LINEAR = dict(linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=4)
ROPE = dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=1.0, mrope_section=[2, 1, 1])
WHOLE = transformers.Qwen3_5ForConditionalGeneration


@pytest.fixture(scope="module")
def qwen3_5(tmp_path_factory):
    """As it is published: with a vision tower, and with a head for speculation that transformers never loads."""
    folder = tmp_path_factory.mktemp("qwen3_5")
    text = (
        tiny.COMMON
        | LINEAR
        | dict(head_dim=8, layer_types=["linear_attention", "full_attention"], rope_parameters=ROPE)
    )
    tower = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=32, patch_size=4)
    torch.manual_seed(0)
    WHOLE(transformers.Qwen3_5Config(text_config=text, vision_config=tower)).save_pretrained(folder)
    weights = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.ones(2, 2)}
    save_file({name: each.clone() for name, each in weights.items()}, folder / "model.safetensors", {"format": "pt"})
    tiny.tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"patch_size": 4}')
    return str(folder)


def train(project, **settings):
    skerry.train(project | {"debug": True, "optimizer": {"lr": 1e-2}} | settings)
    return Path(settings.get("output", project["output"]))


def tensors(folder):
    found = {}
    for path in Path(folder).glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            found |= {name: file.get_tensor(name) for name in list(file.keys())}
    return found


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS).logits


@pytest.mark.parametrize("lora", [{}, {"rank": 2, "targets": "all-linear"}], ids=["full", "lora"])
def test_a_model_trained_on_text_keeps_its_class_and_its_tower_through_a_resume(lora, qwen3_5, project):
    train(project, model=qwen3_5, lora=lora, steps=1)
    run = train(project, model=qwen3_5, lora=lora, steps=2)

    before, after = tensors(qwen3_5), tensors(run / "model")
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert after.keys() == before.keys()
    assert changed
    assert not [name for name in changed if "visual" in name or "mtp" in name]
    for name in ("config.json", "tokenizer_config.json", "preprocessor_config.json"):
        assert json.loads((run / "model" / name).read_bytes()) == json.loads(Path(qwen3_5, name).read_bytes())

    exported = logits(WHOLE.from_pretrained(run / "model"))
    assert (exported - logits(WHOLE.from_pretrained(qwen3_5))).abs().max() > 0.01
    if lora:
        adapted = peft.PeftModel.from_pretrained(WHOLE.from_pretrained(qwen3_5), run / "adapter")
        assert len(transformers.AutoTokenizer.from_pretrained(run / "adapter")) == len(tiny.tokenizer())
    else:
        adapted = transformers.AutoModelForCausalLM.from_pretrained(run / "checkpoints/step-000002")
    torch.testing.assert_close(logits(adapted), exported, atol=1e-4, rtol=0)


def test_an_adapter_that_peft_made_on_the_original_class_loads_with_its_template(qwen3_5, project, tmp_path):
    adapted = peft.get_peft_model(WHOLE.from_pretrained(qwen3_5), peft.LoraConfig(r=2, target_modules="all-linear"))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name and "visual" not in name:
            parameter.data.normal_(std=0.05)
    adapted.save_pretrained(tmp_path / "theirs")
    tiny.tokenizer("Theirs. " + tiny.CHATML).save_pretrained(tmp_path / "theirs")

    run = train(project, model=qwen3_5, lora={"adapter": str(tmp_path / "theirs")}, optimizer={"lr": 1e-12}, steps=1)
    torch.testing.assert_close(logits(WHOLE.from_pretrained(run / "model")), logits(adapted), atol=1e-4, rtol=0)
    assert bytes(next(skerry.episodes(run, tokens=True))["turns"][0]["context"][:7]) == b"Theirs."
    for folder in ("model", "adapter"):
        assert transformers.AutoTokenizer.from_pretrained(run / folder).chat_template.startswith("Theirs.")


def test_an_adapter_that_changes_the_tower_is_refused(qwen3_5, project, tmp_path):
    settings = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(WHOLE.from_pretrained(qwen3_5), settings).save_pretrained(tmp_path / "theirs")
    with pytest.raises(skerry.UsageError, match=r"also changes model\.visual"):
        train(project, model=qwen3_5, lora={"adapter": str(tmp_path / "theirs")})


def test_a_config_in_the_older_form_stays_so_and_the_stops_are_added(project, tmp_path):
    original = Path(shutil.copytree(project["model"], tmp_path / "original"))
    config = json.loads((original / "config.json").read_bytes())
    del config["rope_parameters"], config["dtype"]
    config |= {"rope_theta": 500.0, "torch_dtype": "bfloat16"}
    (original / "config.json").write_text(json.dumps(config))

    rollout = project["rollout"] | {"stop_ids": [7], "stop": ["</answer>", "<|start|>"]}
    model = train(project, model=str(original), rollout=rollout, steps=1) / "model"
    assert json.loads((model / "config.json").read_bytes()) == config | {"torch_dtype": "float32"}
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        assert (model / name).read_bytes() == (original / name).read_bytes()
    generation = transformers.GenerationConfig.from_pretrained(model)
    assert (generation.eos_token_id, generation.stop_strings) == ([tiny.EOS, 7, tiny.START], ["</answer>"])
    pipeline = transformers.pipeline("text-generation", str(model))
    assert pipeline("Go", max_new_tokens=2, tokenizer=pipeline.tokenizer)


def test_a_run_is_saved_though_its_model_is_deleted_meanwhile(project, tmp_path):
    original = shutil.copytree(project["model"], tmp_path / "original")

    def reward(completion):
        shutil.rmtree(original, ignore_errors=True)
        return len(completion)

    model = train(project, model=str(original), agent={"reward": reward}) / "model"
    assert transformers.pipeline("text-generation", str(model))("Go", max_new_tokens=2)
