"""Features in pairs: whole runs that are stopped once and resumed. `make test-pairs` runs every case."""

import contextlib
import itertools
from collections import Counter

import pairs
import pytest
import tiny
import torch
from pair_projects import HELD_OUT, is_flat, task_ids, write_project
from pair_runs import STOP_STEP, Run
from pools import Processes
from whole_runs import changed

import skerry


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        option = metafunc.config.getoption
        cases = pairs.cases(option("pairs_seed")) if option("all_pairs") else pairs.QUICK
        metafunc.parametrize("case", cases, ids=pairs.name_of)


@pytest.mark.parametrize("seed", range(3))
def test_few_cases_hold_every_two_features_together_apart_and_both_off(seed):
    cases = pairs.cases(seed)
    assert cases == pairs.cases(seed)
    assert len(cases) <= 30
    for first, second in itertools.combinations(pairs.FEATURES, 2):
        found = {(first.name in case, second.name in case) for case in cases}
        expected = set(itertools.product([False, True], repeat=2))
        if first.kind and first.kind == second.kind:
            expected.remove((True, True))
        assert found == expected, (first.name, second.name)
    for case in cases:
        kinds = [feature.kind for feature in pairs.features_of(case) if feature.kind]
        assert sorted(kinds) == sorted({feature.kind for feature in pairs.FEATURES if feature.kind})


def test_stop_and_resume(case, tmp_path):
    """Each task is trained once, the weights move, and no process is left."""
    settings = write_project(tmp_path, case)
    [way] = [feature.name for feature in pairs.features_of(case) if feature.kind == "stop"]
    if "islands" in case:
        run, peer, pool = train_in_a_pool(settings, way, tmp_path)
        check_merged_tasks([run, peer], pool, case)
        for island in (run, peer):
            assert moved_weights(tmp_path / "syncer/model", island.folder / "model") == []
    else:
        run = train_alone(settings, way)
        check_tasks(run, case)
    check_resume(run, way, case)
    check_weights(run, settings["model"], case)
    if "evaluation" in case:
        check_evaluations(run, case)
    assert [feature.name for feature in pairs.features_of(case) if feature.shows and not feature.shows(run)] == []


def train_alone(settings, way):
    with Run(settings) as run:
        run.start()
        run.wait_until_held()
        run.stop(way)
        run.resume()
        run.expect_exit(0)
    return run


def train_in_a_pool(settings, way, folder):
    """Beside the run is a peer of one process. It is held until the run is back, or it would finish the pool alone."""
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(Processes(settings, folder))
        syncer = pool.syncer()
        settings = changed(settings, islands={"syncer": pool.url, "name": "run"})
        simple = changed(settings, trainer={"processes": 1}, engine={"placement": "colocated"})
        run = stack.enter_context(Run(settings))
        peer = stack.enter_context(Run(changed(simple, output=str(folder / "peer"), islands={"name": "peer"})))
        run.start()
        peer.start()
        run.wait_until_held()
        run.wait_until(lambda: pool.events("syncer", "round_merged", "island_refused"))
        assert pool.events("syncer", "island_refused") == []
        run.stop(way)
        started = len(run.events("group_started"))
        run.resume()
        run.wait_until(lambda: len(run.events("group_started")) > started)
        peer.open_gates()
        run.expect_exit(0)
        peer.expect_exit(0)
        assert pool.ended(syncer) == [0], pool.log("syncer")
    return run, peer, pool


def stored_groups(run, fate=None):
    """The first episode of each group that was dropped for that reason, or by default trained."""
    return [episode for episode in run.episodes() if episode["index"] == 0 and episode["drop_reason"] == fate]


def ids_of(groups):
    return sorted(group["task"]["id"] for group in groups)


def check_tasks(run, case):
    assert errors_of(run) == []
    assert ids_of(stored_groups(run)) == [task for task in task_ids(case) if not is_flat(task, case)]
    assert ids_of(stored_groups(run, "dynamic_filter")) == [task for task in task_ids(case) if is_flat(task, case)]


def check_merged_tasks(islands, pool, case):
    """A task counts once its step is merged. The syncer knows it by its position in the order."""
    merged = {push for event in pool.events("syncer", "round_merged") for push in event["shares"]}
    pushes = [event for event in pool.events("syncer", "push_accepted") if event["push"] in merged]
    leases = Counter(task for event in pool.events("syncer", "tasks_leased") for task in event["tasks"])
    trained = []
    for island in islands:
        assert errors_of(island) == []
        groups = stored_groups(island)
        pushed = [task for push in pushes if push["name"] == island.folder.name for task in push["tasks"]]
        assert positions_of(groups, island) == sorted(pushed)
        assert max(group["step"] for group in groups) > STOP_STEP
        assert all(is_flat(task, case) for task in ids_of(stored_groups(island, "dynamic_filter")))
        trained += ids_of(groups)
    assert len(trained) == len(set(trained))
    assert not any(is_flat(task, case) for task in trained)
    # A step that the stop left unmerged loses no task: each is leased again.
    given_up = [group for group in stored_groups(islands[0], "unmerged") if group["step"] == STOP_STEP]
    assert all(leases[position] > 1 for position in positions_of(given_up, islands[0]))


def positions_of(groups, run):
    positions = {event["group"]: event["task"] for event in run.events("group_started")}
    return sorted(positions[group["group"]] for group in groups)


def errors_of(run):
    """They include what the reward has against the types of a row's columns."""
    return [episode["error"] for episode in run.episodes() if episode["error"]]


def check_resume(run, way, case):
    [resumed] = run.events("run_resumed")
    assert run.stopped_after >= STOP_STEP
    if way == "sigkill":
        assert STOP_STEP - 1 <= resumed["step"] <= run.stopped_after
    else:
        assert resumed["step"] == run.stopped_after
    if way != "sigkill" and "islands" not in case:
        # A group that waited for its step was saved too. An island gives its own back to the syncer.
        assert run.scored_when_held <= {group["group"] for group in stored_groups(run)}


def check_evaluations(run, case):
    episodes = list(skerry.episodes(run.folder, eval=True))
    assert [episode["error"] for episode in episodes if episode["drop_reason"]] == []
    last = run.events("step_trained")[-1]["step"]
    expected = sorted(itertools.product({*range(0, last, 2), last}, HELD_OUT))
    found = sorted((episode["step"], episode["task"]["id"]) for episode in episodes)
    # An island scores a step again when the pool's weights have replaced its own.
    assert (sorted(set(found)) if "islands" in case else found) == expected


def check_weights(run, base, case):
    moved = moved_weights(base, run.folder / "model")
    assert any("q_proj" in name for name in moved)
    if "frozen_router" in case:
        routers = [name for name in tiny.plain(base).state_dict() if name.endswith("mlp.gate.weight")]
        assert routers
        assert set(routers).isdisjoint(moved)
    if "async" not in case:
        # The engine has the trainer's weights at every step, after the resume too.
        assert max(run.metric("train/train_rollout_logprob_abs_diff")) < 1e-4


def moved_weights(before, after):
    old = tiny.plain(before).state_dict()
    new = tiny.plain(after).state_dict()
    assert all(weight.isfinite().all() for weight in new.values())
    return [name for name in old if not torch.equal(old[name], new[name])]
