"""The sharded trainer on real gloo ranks, against one process."""

import dataclasses
import functools
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import reference
import tiny
import torch
from background import background_loop
from reference import build_batch, group, random_groups, relative_error, turn
from whole_runs import as_file, changed, column, events, low_share, train, trained_answers, wait_until

import skerry
from skerry.config import TrainerConfig
from skerry.islands import codec
from skerry.models.loading import ModelSpec, Shard, load_model
from skerry.training.client import TrainerClient
from skerry.training.distributed.rank_group import RankGroup
from skerry.training.distributed.ranks import full_tensor
from skerry.training.optimizer import LearningRates
from skerry.training.packing import pack
from skerry.training.step import train_step
from skerry.training.transport import Call
from skerry.workers.stop_signal import StopSignal


class Inspected(reference.LocalTrainer):
    def gradients(self):
        models = {"policy": self.policy.model, "critic": self.models.critic or torch.nn.Module()}
        trained = ((f"{kind}/{n}", p) for kind, model in models.items() for n, p in model.named_parameters())
        return {name: full_tensor(parameter.grad).clone() for name, parameter in trained if parameter.requires_grad}

    def held(self):
        return sum(shard.numel() for shard in self.optimizers["policy"].shards.values())

    def lose_the_terminal(self):
        before, (reader, writer) = os.dup(2), os.pipe()
        os.close(reader)
        os.dup2(writer, 2)
        os.kill(os.getpid(), signal.SIGHUP)
        print("as a loss of the user's might", flush=True)
        os.dup2(before, 2)


class Team:
    """Ranks, called as one `Inspected` is."""

    def __init__(self, count, ranks, executor, wait):
        self.count = count
        self._ranks = ranks
        self._executor = executor
        self._wait = wait

    def rebuild(self, arguments):
        _, config, self._algorithm, *_ = arguments
        self._wait(self._ranks.build(functools.partial(Inspected, *arguments), "cpu"))
        self._client = self._wait(TrainerClient.connect(self._ranks, self._executor, config))

    def step(self, batch, lr, critic_lr):
        return self._wait(train_step(self._client, self._algorithm, batch, LearningRates(lr, critic_lr)))

    def on_each(self, function, *args):
        return self._wait(self._ranks.scatter([Call(function, *args)] * self.count))

    def __getattr__(self, method):
        return lambda *args: self.on_each(getattr(Inspected, method), *args)[0]


@pytest.fixture(scope="module", params=[1, 2, 3], ids=lambda count: f"{count} ranks")
def team(request, model_of):
    """One set of processes for all tests, since starting them takes longest."""
    with background_loop() as (wait, stack), ThreadPoolExecutor(1) as executor:
        ranks = wait(RankGroup.start(TrainerConfig(processes=request.param), 1, stack, executor, StopSignal()))

        yield Team(request.param, ranks, executor, wait)


def assert_same_step(team, folder, groups, lr=1e-3, **settings):
    arguments = reference.trainer_arguments(folder, **settings)
    alone, batch = Inspected(*arguments), build_batch(groups, **settings.get("algorithm", {}))
    team.rebuild(arguments)
    expected, found = alone.step(batch, lr, 1e-6), team.step(batch, lr, 1e-6)
    for ours, theirs in [(found, expected), (found.critic, expected.critic)]:
        for name in ("token_sums", "losses", "grad_norms") if theirs else ():
            assert getattr(ours, name) == pytest.approx(getattr(theirs, name), rel=1e-4, abs=1e-5)
    assert found.unpacked_tokens == expected.unpacked_tokens
    assert relative_error(team.gradients(), alone.gradients()) < 1e-4
    return alone, found


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "qwen2_moe", "qwen3_next", "bloom"])
def test_the_gradient_is_that_of_one_process_and_the_export_has_the_update(team, family, model_of, tmp_path):
    alone, _ = assert_same_step(team, model_of(family), random_groups(1), optimizer={"eps": 1e-3})
    team.export(tmp_path / "sharded", None, "fp32")
    alone.export(tmp_path / "alone", None, "fp32")
    sharded, expected = (tiny.plain(tmp_path / name).state_dict() for name in ("sharded", "alone"))
    torch.testing.assert_close(sharded, expected, rtol=0, atol=1e-5)
    held = team.on_each(Inspected.held)
    assert max(held) < 1.25 * sum(held) / team.count  # four experts do not divide by three


def test_attention_sinks_are_sharded_too(team, model_of):
    assert_same_step(team, model_of("gpt_oss"), random_groups(1), optimizer={"eps": 1e-3})


def test_a_model_wide_enough_for_the_compiled_loops_is_sharded_too(team, wide_model):
    assert_same_step(team, wide_model, [group(*[(index, [turn([index] * 50, range(40))]) for index in range(3)])])
    assert team.describe().kernels["policy"].fallback is None


def test_completions_of_1_and_9_tokens_give_the_same_gradient_and_diagnostics(team, model_of):
    algorithm = {"updates_per_step": 2, "kl_loss_coef": 0.1, "clip_ratio": [0.95, 1.05]}
    groups = [group((1, [turn([1, 2], [first])]), (0, [turn([1, 2], range(10, 19))])) for first in (3, 4)]
    _, report = assert_same_step(team, model_of("llama"), groups, algorithm=algorithm, optimizer={"eps": 1e-5})
    assert all(report.token_sums[name] > 0 for name in ("pg_clipfrac", "kl", "entropy"))


@pytest.mark.parametrize("samples", [1, 3])
def test_over_long_samples_that_do_not_divide_among_the_ranks_are_all_trained(team, samples, model_of):
    groups = [group(*[(1 + index, [turn([index] * 20, range(30))]) for index in range(samples)])]
    settings = {"algorithm": {"estimator": "reinforce", "whiten": False}, "micro_batch_tokens": 8}
    assert assert_same_step(team, model_of("qwen3"), groups, **settings)[1].token_sums["tokens"] == 30 * samples


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": {"loss": "gspo", "correction": "geometric", "epochs_per_step": 2}, "micro_batch_tokens": 20},
        {"algorithm": {"estimator": "gae", "kl_reward_coef": 0.1}, "activation_checkpointing": True},
        {"algorithm": {"kl_loss_coef": 1.0, "updates_per_step": 3}, "lora": {"rank": 4}},
        {"algorithm": {"entropy_coef": 0.1}, "offload": True},
    ],
    ids=["episodes across ranks", "a critic", "LoRA with a reference", "offload"],
)
def test_every_kind_of_step_is_that_of_one_process(team, settings, model_of):
    assert_same_step(team, model_of("llama"), random_groups(2), optimizer={"eps": 1e-3}, **settings)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_sharded_adapter_is_saved_and_merged(team, family, model_of, tmp_path):
    alone, _ = assert_same_step(team, model_of(family), random_groups(3), 0.1, lora={"rank": 2}, optimizer={"eps": 0.1})
    ids = list(range(20))
    team.export(tmp_path / "model", None, "fp32")
    team.save_policy(tmp_path / "adapter")
    merged = tiny.plain_logprobs(tiny.plain(tmp_path / "model"), ids[:1], ids[1:]).tolist()
    team.rebuild(reference.trainer_arguments(model_of(family), lora={"adapter": str(tmp_path / "adapter")}))
    for found in (merged, team.on_each(lambda rank: rank.sender.logprobs(ids))[0]):
        assert found == pytest.approx(alone.sender.logprobs(ids), abs=1e-4)


@pytest.mark.parametrize(("precision", "base"), [("bf16", "full"), ("fp32", "4bit")])
def test_ranks_share_out_a_frozen_base_in_bf16_and_each_holds_one_in_4_bits(team, precision, base, tmp_path):
    folder = tiny.save(tmp_path / "model", "gpt_oss", torch.bfloat16, hidden_size=64, intermediate_size=64)
    lora = {"rank": 2, "experts": True, "base": base}
    arguments = reference.trainer_arguments(folder, precision=precision, lora=lora, optimizer={"eps": 0.1})
    alone = Inspected(*arguments)
    team.rebuild(arguments)
    for name, trainer in {"alone": alone, "sharded": team}.items():
        trainer.step(build_batch(random_groups(3)), 0.1, 0.0)
        trainer.export(tmp_path / name, None, "fp32")
    assert relative_error(team.gradients(), alone.gradients()) < (1e-4 if precision == "fp32" else 0.1)
    sharded, expected = (tiny.plain(tmp_path / name).state_dict() for name in ("sharded", "alone"))
    torch.testing.assert_close(sharded, expected, rtol=0, atol=1e-4 if precision == "fp32" else 0.02)


def test_a_rank_reads_only_its_share_of_a_mixture_of_experts(tmp_path):
    folder = tiny.save(tmp_path, "qwen2_moe", num_hidden_layers=12, layer_types=["full_attention"] * 12)
    model = load_model(ModelSpec(folder, shard=Shard(1, 4)))
    size = sum(4 * parameter.numel() for parameter in model.parameters())
    assert sum(parameter.untyped_storage().nbytes() for parameter in model.parameters()) < 0.35 * size


def test_ranks_get_like_amounts_of_work(model_of):
    trainer = reference.trainer(model_of("llama"))
    rules = dataclasses.replace(trainer.describe().packing["policy"], ranks=3, can_reuse_prefix=False)
    batch = build_batch(random_groups(0, count=30, longest=40))
    loads = [[each.packed.tree.size for each in own] for own in pack(batch, batch.updates[0], rules, 900)]
    assert len(set(map(len, loads))) == 1
    assert max(map(sum, loads)) < 1.1 * min(map(sum, loads))


def test_a_run_saved_on_two_ranks_resumes_on_three_and_on_one_with_the_same_metrics(project, tmp_path):
    project = changed(project, agent={"reward": low_share, "success_threshold": 0.5}, debug=True)
    project = changed(project, optimizer={"eps": 1e-4})  # or Adam would blow up the rounding of gradients near zero
    alone = train(project, steps=4, output=str(tmp_path / "alone"))
    for steps, processes in [(1, 1), (2, 2), (3, 3), (4, 1)]:
        run = train(project, steps=steps, trainer={"processes": processes})
    for row, expected in zip(skerry.metrics(run), skerry.metrics(alone), strict=True):
        assert {"passrate/pass@2", "rollout/correct/count"} <= row.keys()
        for name, value in expected.items():
            if name.startswith("train/") or "log_prob" in name:
                assert row[name] == pytest.approx(value, rel=1e-3, abs=1e-5), name
            elif not name.startswith("perf/"):
                assert row[name] == value, name
    torch.testing.assert_close(*(tiny.plain(each / "model").state_dict() for each in (run, alone)), rtol=0, atol=1e-5)


def test_a_killed_rank_ends_the_job_with_the_cause_and_the_same_command_resumes(project, tmp_path):
    gate = tmp_path / "gate"
    (tmp_path / "loss.py").write_text(
        "import os, pathlib, time, torch\n"
        "def loss(logprobs, advantages):\n"
        f"    gate = pathlib.Path({str(gate)!r})\n"
        "    if torch.distributed.get_rank() and (gate.parent / 'run/checkpoints/step-000001').exists():\n"
        "        if not gate.exists():\n"
        "            gate.write_text(str(os.getpid()))\n"
        "            time.sleep(600)\n"
        "    return -logprobs * advantages\n"
    )
    settings = {"trainer": {"processes": 2}, "checkpoint": {"every": 1}, "algorithm": {"loss": "loss.py:loss"}}
    command = [sys.executable, "-m", "skerry", "train", as_file(project, steps=3, **settings)]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        rank = wait_until(lambda: gate.exists() and gate.read_text())
        children = job.children(recursive=True)
        os.kill(int(rank), signal.SIGKILL)
        errors = job.communicate(timeout=30)[1]
    assert job.returncode == 1
    assert "rank 1 failed: its process was killed by SIGKILL" in errors
    assert not psutil.wait_procs(children, timeout=5)[1]
    subprocess.run(command, check=True)
    assert column(project["output"], "step") == [1, 2, 3]
    assert events(project["output"], "run_resumed")[0]["step"] == 1
    assert len(set(trained_answers(project["output"]))) == 6


def test_a_sharded_island_pushes_and_applies_the_same_bits(team, model_of, tmp_path):
    arguments = reference.trainer_arguments(model_of("qwen2_moe"))
    team.rebuild(arguments)
    alone = Inspected(*arguments)
    codec.write(tmp_path / "change", {name: codec.encode(tensor / 9) for name, tensor in alone.weights()})

    def apply_and_push(trainer, name):
        trainer.base_weights.reset(None)
        trainer.base_weights.advance(tmp_path / "change", tmp_path / "change")
        trainer.base_weights.write_change(tmp_path / name)
        return trainer.base_weights.reset(None)

    assert apply_and_push(alone, "alone") == team.on_each(apply_and_push, "sharded")[0]
    assert (tmp_path / "alone").read_bytes() == (tmp_path / "sharded").read_bytes()


def test_a_checkpoint_passes_between_one_process_and_ranks_bit_for_bit(team, model_of, tmp_path, monkeypatch):
    monkeypatch.setattr("skerry.training.trainer_state.FILE_BYTES", 2**14)
    arguments = reference.trainer_arguments(model_of("qwen2_moe"), algorithm={"estimator": "gae"})[:-1]
    first = Inspected(*arguments)
    first.step(build_batch(random_groups(1), estimator="gae"), 1e-3, 1e-3)
    for name in ("alone", "sharded"):
        (tmp_path / name).mkdir()
    first.save(tmp_path / "alone", None)
    team.rebuild((*arguments, tmp_path / "alone"))
    team.save(tmp_path / "sharded", None)
    torch.testing.assert_close(
        Inspected(*arguments, tmp_path / "sharded").state.tensors(), first.state.tensors(), rtol=0, atol=0
    )


def test_ranks_save_after_their_terminal_has_closed(team, model_of, tmp_path):
    team.rebuild(reference.trainer_arguments(model_of("llama")))
    team.lose_the_terminal()
    team.save(tmp_path, None)
    assert tiny.plain(tmp_path)
