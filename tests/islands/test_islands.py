"""Syncers and islands as real processes. `make test-islands` runs these 32 times on busy cores."""

import asyncio
import contextlib
import os
import signal
from pathlib import Path

import psutil
import pytest
import tiny
import torch
from pools import TOKEN, Processes, Scripted, encoded
from safetensors.torch import load_file
from slow_link import SlowLink
from whole_runs import changed, column, low_share, wait_until, weights

import skerry


@pytest.fixture
def pool(project, tmp_path):
    del project["steps"]
    settings = changed(project, agent={"reward": low_share}, debug=True, rollout={"max_new_tokens": 3})
    with Processes(settings, tmp_path) as processes:
        yield processes


def start_of(pool):
    return {name: tensor.detach() for name, tensor in tiny.plain(pool.settings["model"]).named_parameters()}


def assert_one_model(pool, survivors, others=()):
    for name in survivors:
        assert weights(pool.folder / name) == weights(pool.folder / "syncer")
    report = skerry.audit(*(pool.folder / name for name in ["syncer", *survivors, *others]))
    assert (report["problems"], report["tasks"]["pending"], report["groups"]["pending"]) == (
        [],
        0,
        report["groups"]["pending"] * bool(others),
    )
    assert report["tasks"]["merged"] == report["groups"]["trained"] > 0
    return report


def test_strict_averaging_of_adapters_keeps_step_and_follows_the_schedule_over_tls(pool):
    Path(pool.settings["data"]["train"]).write_text('{"prompt": "One task"}')
    islands = {"sync_every": 1, "lead_cap": 1, "rounds": 4, "quorum": 2, "tls": True}
    islands["lease"] = 3600  # no heartbeat comes in time, so each wait must end with what it waits for
    pool.settings = changed(pool.settings, islands=islands, lora={"rank": 2}, optimizer={"schedule": "linear"})
    url, syncer = pool.url.replace("http", "https"), pool.syncer()
    assert pool.ended(pool.island("stranger", url, token="another long secret")) == [2]
    assert "another SKERRY_TOKEN" in pool.log("stranger")
    assert pool.ended(pool.island("a", url), pool.island("b", url), syncer) == [0, 0, 0]
    assert assert_one_model(pool, "ab")["groups"]["trained"] == 16
    assert [list(event["shares"].values()) for event in pool.events("syncer", "round_merged")] == [[0.5, 0.5]] * 4
    assert column(pool.folder / "a", "train/lr") == pytest.approx([1e-3, 0.75e-3, 0.5e-3, 0.25e-3])
    assert max(column(pool.folder / "b", "train/train_rollout_logprob_abs_diff")) < 1e-4
    first, second = (
        [e["turns"][0]["ids"] for e in skerry.episodes(pool.folder / n, step=1, tokens=True)] for n in "ab"
    )
    assert not {*map(tuple, first)} & {*map(tuple, second)}  # S8
    assert [(e["reason"], e["sent"]) for e in pool.events("a", "elastic_leave")] == [("finished", True)]
    assert not any(TOKEN.encode() in path.read_bytes() for path in pool.folder.rglob("*") if path.is_file())


async def unhurried(completions):
    """So that islands which wait for the test's next move leave it the cores."""
    await asyncio.sleep(0.1)
    return [await low_share(completion) for completion in completions]


def test_the_run_outlives_kills_a_partition_and_a_late_joiner_and_all_end_with_the_same_weights(pool):
    def takes_part(name):
        known = len(pool.events("syncer", "round_merged"))
        wait_until(lambda: any(name in event["names"] for event in pool.events("syncer", "round_merged")[known:]))

    pool.settings = changed(pool.settings, agent={"reward": unhurried}, islands={"lease": 3.0, "grace": 0.05})
    syncer = pool.syncer(rounds=10**6)
    with contextlib.closing(SlowLink(pool.port)) as link:
        steady, cut = pool.island("steady"), pool.island("cut", link.url, rollout={"max_staleness": 1})
        doomed = pool.island("doomed")
        for name in ("cut", "doomed"):
            takes_part(name)
        doomed.kill()
        link.is_cut = True
        for name in ("cut", "doomed"):
            pool.wait_for("pool_leave", name=name, reason="lease_expired")
        link.is_cut = False
        pool.wait_for("round_merged", round=9)  # by when a joiner needs a snapshot
        late = pool.island("late")
        for name in ("cut", "late"):
            takes_part(name)
        late.kill()
        late.join()
        late = pool.island("late")
        pool.wait_for("elastic_join", count=2, on="late")
        syncer.kill()
        syncer.join()
        syncer = pool.syncer(rounds=len(pool.events("syncer", "round_merged")) + 3)
        assert pool.ended(steady, cut, late, syncer) == [0] * 4
    report = assert_one_model(pool, ["steady", "cut", "late"], ["doomed"])
    assert report["groups"]["dropped"]["unmerged"] > 0 < report["tasks"]["returned"]
    assert pool.events("cut", "progress_discarded")
    assert weights(pool.folder / "syncer") != {
        name: tensor.numpy().tobytes() for name, tensor in start_of(pool).items()
    }


def test_a_leave_is_recorded_as_sent_only_if_it_was_written(pool):
    pool.settings = changed(pool.settings, islands={"lead_cap": 1, "quorum": 9, "rounds": 1})
    syncer, first, second = pool.syncer(), pool.island("first"), pool.island("second")
    pool.wait_for("push_accepted", count=2)
    os.kill(first.pid, signal.SIGTERM)
    assert pool.wait_for("pool_leave")["reason"] == "stopped"
    os.kill(second.pid, signal.SIGSTOP)
    syncer.kill()
    syncer.join()
    assert pool.ended(first, pool.syncer(quorum=1, lease=0.5)) == [143, 0]
    assert pool.wait_for("pool_leave", name="second")["reason"] == "lease_expired"
    os.kill(second.pid, signal.SIGTERM)
    os.kill(second.pid, signal.SIGCONT)
    assert pool.ended(second) == [143]
    leaves = [pool.wait_for("elastic_leave", on=name) for name in ("first", "second")]
    assert [(leave["sent"], leave.get("not_sent")) for leave in leaves] == [(True, None), (False, "syncer_shut_down")]
    assert skerry.audit(*(pool.folder / name for name in ("syncer", "first", "second")))["tasks"]["merged"] == 8


def test_bad_requests_are_refused_and_change_nothing(pool, tmp_path):
    start, _ = start_of(pool), pool.syncer(rounds=1, quorum=1)
    good = {name: torch.full_like(tensor, 7 / 1024) for name, tensor in start.items()}
    name = next(iter(good))
    assert pool.ended(pool.island("other", model=tiny.save(tmp_path / "model", seed=1))) == [2]
    assert "refused this island: model differs from the pool's" in pool.log("other")

    async def main():
        async with Scripted(pool, "x") as island, Scripted(pool, "x", "a wrong token") as stranger:
            assert (await stranger.join())[0] == 401
            assert await island.join(seed=5) == (409, b"seed differs from the pool's: 5 on the island, 0 here.")
            await island.join()
            tasks, stranger.session = await island.lease(2), island.session
            assert (await stranger.push(encoded(good, tmp_path), tasks))[0] == 401
            assert (await stranger.ask("GET", "snapshot/0"))[0] == 401
            for content, named, status, cause in [
                (bytes(10**6), tasks, 413, b"at most"),
                (encoded(good | {name: good[name] * torch.nan}, tmp_path), tasks, 422, b"not finite"),
                (encoded(good | {name: good[name] * 1e30}, tmp_path), tasks, 422, b"absurdly large"),
                (encoded(good | {name: good[name][:8]}, tmp_path), tasks, 422, b"its tensor"),
                (b"\x80\x04 a pickle", tasks, 422, b"no safetensors file"),
                (encoded(good, tmp_path), [99], 422, b"not leased to it"),
            ]:
                found, answer = await island.push(content, named)
                assert (found, cause in answer) == (status, True), answer
            assert not pool.events("syncer", "push_accepted", "round_merged")
            assert (await island.push(encoded(good, tmp_path), tasks))[0] == 200
            pool.wait_for("round_merged")
            assert (await island.ask("POST", "leave", json={"reason": "finished", "digest": "0" * 64}))[0] == 409
            await island.ask("POST", "leave", json={"reason": "stopped"})

    asyncio.run(main())
    pool.wait_for("run_finished")
    assert "x has been refused 3 times in a row" in pool.log("syncer")
    final = load_file(pool.folder / "syncer/model/model.safetensors")
    torch.testing.assert_close(final, {name: start[name] + good[name] for name in start}, rtol=0, atol=0)


def test_a_push_weighs_the_same_whoever_arrives_counts_once_and_is_refused_when_too_late(pool, tmp_path):
    content = encoded(start_of(pool), tmp_path)
    pool.syncer(rounds=9, quorum=1, grace=0.0, max_lag=1)

    async def main():
        async with Scripted(pool, "small") as small, Scripted(pool, "large") as large, Scripted(pool, "slow") as slow:
            await small.join(groups=1), await large.join(groups=3), await slow.join(groups=4)
            few, many = await small.lease(3), await large.lease(6)
            assert (await small.ask("POST", "lease", json={"seen": 0, "wanted": 3}))[1]["tasks"] == few == [0, 1, 2]
            await small.push(content, few[:1])
            pool.wait_for("round_merged", round=1)
            assert (await small.commit())[0] == 200
            await large.push(content, many[:3])
            pool.wait_for("round_merged", round=2)
            assert b"2 rounds behind" in (await small.push(content, few[1:2]))[1]
            await large.ask("POST", "leave", json={"reason": "stopped"})
            assert (await large.push(content, many[3:], round=2))[0] == 410
            assert await slow.lease(4) == [*many[3:], 9]

    asyncio.run(main())
    assert [list(event["shares"].values()) for event in pool.events("syncer", "round_merged")] == [[0.25], [0.75]]
    assert skerry.audit(pool.folder / "syncer")["tasks"] == {
        "leased": 13,
        "merged": 4,
        "pending": 6,
        "dropped": 0,
        "returned": 3,
    }


def test_the_syncers_memory_does_not_grow_from_4_to_32_islands(pool, tmp_path, request):
    pool.settings = changed(pool.settings, model=tiny.save(tmp_path / "model", hidden_size=256, intermediate_size=1024))
    content, peaks = encoded(start_of(pool), tmp_path), []
    syncer = psutil.Process(pool.syncer(rounds=9, quorum=4, grace=600.0, lease=600.0).pid)

    async def main():
        async with contextlib.AsyncExitStack() as stack:
            islands = [await stack.enter_async_context(Scripted(pool, f"island-{number}")) for number in range(32)]
            for round, count in enumerate([4, 4, 32]):
                for island in islands[:count]:
                    await (asyncio.sleep(0) if island.session else island.join())
                tasks = [await island.lease(2) for island in islands[:count]]
                await asyncio.gather(
                    *(island.push(content, own, round) for island, own in zip(islands, tasks, strict=False))
                )
                assert pool.wait_for("round_merged", round=round + 1)["pool"] == count
                await asyncio.gather(*(island.ask("GET", f"change/{round + 1}") for island in islands[:count]))
                status = Path(f"/proc/{syncer.pid}/status").read_text()
                peaks.append(1024 * int(status.partition("VmHWM:")[2].split()[0]))

    asyncio.run(main())
    request.node.add_report_section("call", "peaks", f"{peaks}, with pushes of {len(content)} bytes")
    assert peaks[2] - peaks[1] < 28 * len(content) / 2  # half of what the further pushes alone would take
