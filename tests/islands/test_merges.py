"""The arithmetic of islands: the codec, the merges and the base weights."""

import asyncio
import errno
from unittest import mock

import aiohttp
import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from logged_runs import START_FIELDS
from plain_step import nudge
from whole_runs import train

import skerry
from skerry.config import IslandsConfig
from skerry.islands import codec, wire
from skerry.islands.link import Link
from skerry.islands.merge import GlobalWeights, MergedRound, merged_rounds
from skerry.storage.events import RoundMerged, RunStarted

SHAPES = {"matrix": (5, 40), "bias": (3,)}


def decoded(path, like):
    return {name: codec.add_(torch.zeros_like(tensor), codec.read(path, name)) for name, tensor in like.items()}


def push(weights, name, seed):
    """Returns the change as the syncer reads it."""
    torch.manual_seed(seed)
    change = {key: 1e-3 * torch.randn(shape) for key, shape in SHAPES.items()}
    codec.write(weights.push_path(name), {key: codec.encode(tensor) for key, tensor in change.items()})
    return decoded(weights.push_path(name), change)


def started(folder, **config):
    tensors = {name: torch.ones(shape) for name, shape in SHAPES.items()}
    return tensors, GlobalWeights(tensors, IslandsConfig(**config), folder)


@given(st.integers(1, 700), st.integers(-25, 2), st.integers(0, 2**31))
def test_a_number_is_off_by_at_most_half_a_level_and_zero_stays_zero(size, exponent, seed):
    generator = torch.Generator().manual_seed(seed)
    change = torch.randn(size, generator=generator) * 10.0**exponent * (torch.rand(size, generator=generator) < 0.8)
    with mock.patch.dict(codec.BLOCKS_AT_ONCE, cpu=3):
        found = codec.add_(torch.zeros(size), codec.encode(change))
    for ours, exact in zip(found.split(64), change.split(64), strict=True):
        assert (ours - exact).abs().max() <= exact.abs().max() / 14 * 1.01 + 1e-29
    assert not found[change == 0].any()


@pytest.mark.parametrize("merge", ["average", "nesterov", "rda"])
def test_the_published_changes_add_up_to_the_formulas_with_no_error_building_up(merge, tmp_path):
    tensors, weights = started(tmp_path, merge=merge, outer_lr=0.7)
    exact = {name: torch.nn.Parameter(tensor.double()) for name, tensor in tensors.items()}
    outer = torch.optim.SGD(exact.values(), 0.7, **{"momentum": 0.9, "nesterov": True} if merge == "nesterov" else {})
    copy, shares = {name: tensor.clone() for name, tensor in tensors.items()}, {"a": 0.2, "b": 0.5}
    for round in range(1, 41):
        changes = {name: push(weights, name, 2 * round + index) for index, name in enumerate(shares)}
        weights.merge(round, shares)
        for name, parameter in exact.items():
            parts = [(share, changes[island][name].double()) for island, share in shares.items()]
            update = sum(share * change for share, change in parts)
            if merge == "rda":
                direction = sum(share * change / change.norm() for share, change in parts)
                update = sum(share * change.norm() for share, change in parts) * direction / direction.norm()
            parameter.grad = -update
            codec.add_(copy[name], codec.read(weights.path("change", round), name))
        outer.step()
    last = decoded(weights.path("change", 40), copy)
    for name, tensor in tensors.items():
        assert torch.equal(tensor, copy[name])
        assert (tensor - exact[name]).abs().max() < last[name].abs().max() / 14 * 1.02 + 2e-6


@pytest.mark.parametrize("merge", ["average", "nesterov"])
@pytest.mark.parametrize("crash_after", [0, 2, 3, 5])
def test_a_restarted_syncer_goes_on_to_the_same_bits(merge, crash_after, tmp_path_factory):
    def run(folder, crash_after):
        rounds, (_, weights) = [], started(folder, merge=merge)
        weights.restore([])
        for round in range(1, 8):
            if len(rounds) == crash_after:
                _, weights = started(folder, merge=merge)
                weights.restore(rounds)
            push(weights, str(round), round)
            rounds.append(MergedRound({str(round): 0.5}, IslandsConfig(merge=merge)))
            weights.merge(round, rounds[-1].shares)
            if round == 3:
                weights.snapshot(3)
                weights.snapshot_round = 3
                weights.prune(set(), 0)
        return weights.digest()

    assert run(tmp_path_factory.mktemp("crashed"), crash_after) == run(tmp_path_factory.mktemp("unbroken"), None)


@pytest.mark.parametrize("before", [{"merge": "average", "outer_lr": 1.0}, {"merge": "nesterov", "outer_lr": 0.7}])
def test_a_new_outer_rate_does_not_reach_back_to_earlier_rounds(before, tmp_path):
    _, weights = started(tmp_path, **before)
    weights.restore([])
    push(weights, "1", 1)
    weights.merge(1, {"1": 1.0})
    history = [
        RunStarted(**START_FIELDS, settings={f"islands.{name}": value for name, value in before.items()}),
        RoundMerged(1, {"1": 1.0}, names=["a"], pool=1, groups=1, bytes_in=0, bytes=0, seconds=0.0),
    ]

    now = {"merge": "average", "outer_lr": 0.1}
    _, restarted = started(tmp_path, **now)
    restarted.restore(merged_rounds(history, IslandsConfig(**now)))
    # A round without pushes publishes only what compression left out before.
    for each in (weights, restarted):
        each._apply_round(2, MergedRound({}, IslandsConfig(**now)), is_published=False)
    assert restarted.digest() == weights.digest()


def test_an_island_keeps_its_later_steps_and_what_compression_left_out(model_of, tmp_path):
    trainer = reference.trainer(model_of("llama"))

    def now():
        return {name: tensor.clone() for name, tensor in trainer.weights()}

    def merged(name, seed):
        torch.manual_seed(seed)
        codec.write(tmp_path / name, {key: codec.encode(0.01 * torch.randn_like(t)) for key, t in start.items()})
        return decoded(tmp_path / name, start)

    start = now()
    trainer.base_weights.reset(None)
    nudge(trainer.policy.model, 1)
    at_push = now()
    trainer.base_weights.write_change(tmp_path / "push")
    nudge(trainer.policy.model, 2)
    before, sent, others, own = now(), decoded(tmp_path / "push", start), merged("others", 0), merged("own", 1)
    trainer.base_weights.advance(tmp_path / "others", None)
    torch.testing.assert_close(now(), {name: before[name] + others[name] for name in start}, rtol=0, atol=0)
    trainer.base_weights.advance(tmp_path / "own", tmp_path / "push")
    latest = {name: start[name] + others[name] + own[name] for name in start}
    residual = {name: at_push[name] - start[name] - sent[name] for name in start}
    expected = {name: latest[name] + (before[name] - at_push[name]) + residual[name] for name in start}
    torch.testing.assert_close(now(), expected, rtol=0, atol=1e-6)
    assert trainer.base_weights.reset(None) == codec.digest(latest[name] for name in sorted(latest))


def test_a_leave_that_cannot_be_written_says_so(monkeypatch):
    async def main():
        link, unreachable = (
            Link(IslandsConfig(syncer="http://127.0.0.1:1", name="a"), print),
            OSError(errno.EHOSTUNREACH, ""),
        )
        with mock.patch(
            "aiohttp.TCPConnector.connect", side_effect=aiohttp.ClientConnectorError(mock.Mock(), unreachable)
        ):
            facts = await link.leave("session", wire.Leave(reason="stopped"))
        await link.close()
        return facts

    monkeypatch.setenv("SKERRY_TOKEN", "x" * 16)
    assert asyncio.run(main()) == "not_written"


@pytest.mark.parametrize(
    ("token", "url", "message"),
    [("short", "http://127.0.0.1:1", "Set SKERRY_TOKEN"), ("x" * 16, "http://syncer.invalid", "unencrypted")],
)
def test_an_island_that_would_be_unsafe_does_not_start(project, monkeypatch, token, url, message):
    monkeypatch.setenv("SKERRY_TOKEN", token)
    with pytest.raises(skerry.UsageError, match=message):
        train(project, islands={"syncer": url, "name": "a"})


def test_agents_do_not_see_the_token(project, monkeypatch):
    monkeypatch.setenv("SKERRY_TOKEN", "x" * 16)
    run = train(project, steps=1, agent={"reward": lambda: float("SKERRY_TOKEN" in __import__("os").environ)})
    assert {episode["reward"] for episode in skerry.episodes(run)} == {0.0}
