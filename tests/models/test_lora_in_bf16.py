"""A young adapter changes less than bf16 can tell apart. Sampler and trainer must have all of that change."""

import adapter_effect
import peft
import pytest
import stand_in
import tiny
import torch
from adapter_effect import LENGTH, SEQUENCES, WHOLE, exact_change, logprobs, share, trainer_logprobs
from background import background_loop
from engine_steps import drain
from whole_runs import changed, low_share

import skerry
from skerry.config import EngineConfig, LoraConfig
from skerry.engines.embedded.scheduler import BatchScheduler
from skerry.engines.protocol import Request, Sampling
from skerry.models.loading import ModelSpec


def engine_for(folder, device="cpu", **lora):
    return BatchScheduler(ModelSpec(folder, device, "bf16", lora=LoraConfig(**lora)), EngineConfig(), tiny.tokenizer())


def sampler_logprobs(engine):
    """The distributions that the engine draws from, while it is made to decode `SEQUENCES`."""
    found = torch.zeros(*SEQUENCES.shape, tiny.VOCAB)
    following = SEQUENCES.roll(-1, 1).tolist()

    def dictate(logits, generations):
        rows = [generation.request.seed for generation in generations]
        places = [len(generation.logprobs) for generation in generations]
        found[rows, places] = logits.log_softmax(-1).cpu()
        return [(following[row][place], 0.0) for row, place in zip(rows, places, strict=True)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("skerry.engines.embedded.scheduler.sample", dictate)
        drain(engine, [Request(ids[:1], Sampling(LENGTH), row) for row, ids in enumerate(SEQUENCES.tolist())])
    return found


@pytest.mark.parametrize("family", ["llama", "gemma3", "bloom"], ids=["fast layers", "shared", "its own forward"])
def test_sampler_and_trainer_have_the_whole_effect_after_5_steps_and_after_20(family, tmp_path):
    folder = adapter_effect.save_base(tmp_path / "base", family)
    trainer = adapter_effect.trainer(folder)
    engine = engine_for(folder, rank=16)
    sampler_before = sampler_logprobs(engine)
    trainer_before = trainer_logprobs(trainer)
    for steps in (5, 15):
        adapter_effect.train(trainer, steps)
        engine.load_weights(trainer.weights(frozen_too=True), lent=True)
        engine.restart(steps)
        trainer.save_policy(tmp_path / "adapter")
        exact = exact_change(folder, tmp_path / "adapter")
        sampler_share = share(sampler_logprobs(engine) - sampler_before, exact)
        trainer_share = share(trainer_logprobs(trainer) - trainer_before, exact)
        assert (sampler_share, trainer_share) == (WHOLE, WHOLE)
        assert sampler_share >= 0.9 * trainer_share


def test_an_adapter_of_some_layers_keeps_its_effect_in_an_engine_that_gets_files(tmp_path, device, monkeypatch):
    """With biases, and with the products that a GPU uses."""
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    folder = adapter_effect.save_base(tmp_path / "base", "qwen2")
    targets = ["q_proj", "v_proj", "up_proj", "down_proj"]
    trainer = adapter_effect.trainer(folder, device, targets=targets)
    partitioned = engine_for(folder, device, rank=16, targets=targets)
    before = sampler_logprobs(partitioned)
    adapter_effect.train(trainer, 10)
    trainer.sender.write_part(0, tmp_path / "part")
    partitioned.load_weights_file(tmp_path / "part")
    partitioned.restart(1)
    trainer.save_policy(tmp_path / "adapter")
    resumed = engine_for(folder, device, adapter=str(tmp_path / "adapter"))
    for engine in (partitioned, resumed):
        assert share(sampler_logprobs(engine) - before, exact_change(folder, tmp_path / "adapter")) == WHOLE


def test_a_merged_export_in_bf16_keeps_the_effect(tmp_path):
    folder = adapter_effect.save_base(tmp_path / "base")
    trainer = adapter_effect.trainer(folder)
    adapter_effect.train(trainer, 10)
    trainer.save_policy(tmp_path / "adapter")
    trainer.export(tmp_path / "model", None, "bf16")
    change = logprobs(tiny.plain(tmp_path / "model")) - logprobs(tiny.plain(folder))
    assert share(change, exact_change(folder, tmp_path / "adapter")) == WHOLE


def test_a_server_in_bf16_gets_weights_that_keep_the_effect(project, tmp_path):
    folder = adapter_effect.save_base(tmp_path / "base")
    trainer = adapter_effect.trainer(folder)
    adapter_effect.train(trainer, 10)
    trainer.save_policy(tmp_path / "adapter")
    served = []

    class InBf16(stand_in.StandIn):
        def use(self, spec):
            # peft adds an adapter's change to the rounded output, as vLLM and SGLang do.
            model = tiny.plain(spec.name).bfloat16()
            served.append(logprobs(peft.PeftModel.from_pretrained(model, spec.lora.adapter) if spec.lora else model))
            super().use(spec)

    project = changed(project, model=folder, precision="bf16", lora={"adapter": str(tmp_path / "adapter")})
    project = changed(project, data={"eval": project["data"]["train"]}, agent={"reward": low_share}, debug=True)
    with background_loop() as (wait, stack):
        skerry.evaluate(changed(project, engine=wait(stand_in.serve(stack, InBf16(folder)))))
    assert share(served[1] - served[0], exact_change(folder, tmp_path / "adapter")) == WHOLE
