"""A trainer that resumes with other settings than those of its checkpoint."""

import pytest
import reference
import tiny
import torch
from reference import build_batch, random_groups

import skerry

GAE = {"estimator": "gae"}


def resumed(trainer, folder, model, **settings):
    folder.mkdir()
    trainer.save(folder, None)
    return reference.LocalTrainer(*reference.trainer_arguments(model, **settings)[:-1], folder)


def stepped(trainer, **algorithm):
    trainer.step(build_batch(random_groups(0), **algorithm), 1e-3, 1e-3)
    return trainer


def updates_of(optimizer):
    """How many each parameter has had, for routers and for the rest."""
    counts = {name: int(optimizer._adam.state[part]["step"]) for name, part in optimizer.shards.items()}
    routers = {count for name, count in counts.items() if ".gate." in name}
    return routers, {count for name, count in counts.items() if ".gate." not in name}


def parameters_of(trainer):
    models = {"policy": trainer.policy.model, "critic": trainer.models.critic or torch.nn.Module()}
    return {f"{kind}.{n}": p.detach().clone() for kind, model in models.items() for n, p in model.named_parameters()}


def test_adams_new_settings_take_effect_on_the_old_moments(model_of, tmp_path):
    settings = {"betas": [0.5, 0.6], "eps": 1e-3, "weight_decay": 0.3}
    before = stepped(reference.trainer(model_of("llama")))
    after = resumed(before, tmp_path / "saved", model_of("llama"), optimizer=settings)
    for group in before.optimizers["policy"]._adam.param_groups:
        group.update(settings, weight_decay=0.3 if group["params"][0].ndim == 2 else 0.0)
    torch.testing.assert_close(parameters_of(stepped(after)), parameters_of(stepped(before)), rtol=0, atol=0)


def test_a_router_may_be_frozen_and_thawed_and_only_its_moments_start_fresh(model_of, tmp_path):
    model = model_of("qwen2_moe")
    trainer = stepped(reference.trainer(model, algorithm=GAE), **GAE)
    for name, is_frozen in [("frozen", True), ("thawed", False)]:
        expected = parameters_of(trainer)
        trainer = resumed(trainer, tmp_path / name, model, algorithm=GAE, freeze_router=is_frozen)
        torch.testing.assert_close(parameters_of(trainer), expected, rtol=0, atol=0)
        stepped(trainer, **GAE)
    assert updates_of(trainer.optimizers["policy"]) == updates_of(trainer.optimizers["critic"]) == ({1}, {3})


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["full", "lora"])
def test_a_critic_may_be_added_and_dropped(model_of, tmp_path, lora):
    model = model_of("llama")
    trainer = stepped(reference.trainer(model, lora=lora))
    trainer = stepped(resumed(trainer, tmp_path / "added", model, lora=lora, algorithm=GAE), **GAE)
    assert (updates_of(trainer.optimizers["policy"])[1], updates_of(trainer.optimizers["critic"])[1]) == ({2}, {1})
    trainer = stepped(resumed(trainer, tmp_path / "dropped", model, lora=lora))
    assert updates_of(trainer.optimizers["policy"])[1] == {3}


def test_no_other_parameter_starts_fresh_in_silence(model_of, tmp_path):
    trainer = reference.trainer(model_of("llama"), lora={"rank": 2, "targets": ["q_proj"]})
    with pytest.raises(skerry.UsageError, match=r"holds no policy\..*v_proj"):
        resumed(trainer, tmp_path / "more", model_of("llama"), lora={"rank": 2, "targets": ["q_proj", "v_proj"]})
    with pytest.raises(skerry.UsageError, match=r"does not fit this run.*shape"):
        resumed(trainer, tmp_path / "wider", model_of("llama"), lora={"rank": 3, "targets": ["q_proj"]})


def test_a_critic_of_another_depth_is_refused(model_of, tmp_path):
    trainer = reference.trainer(model_of("llama"), algorithm=GAE)
    deeper = tiny.save(tmp_path / "model", num_hidden_layers=3)
    with pytest.raises(skerry.UsageError, match=r"holds no critic\..*layers\.2"):
        resumed(trainer, tmp_path / "saved", deeper, algorithm=GAE)
