"""What a syncer and its islands train, store and send, and what becomes of it on a bad disk."""

import asyncio
import shutil
from pathlib import Path

import pytest
import reference
import tiny
import torch
import transformers
from full_disk import files_of_at_most
from PIL import Image
from pools import TOKEN, Processes, Scripted, encoded
from safetensors.torch import load_file, save_file
from test_merges import push, started
from whole_runs import changed, low_share, notices, weights

import skerry
from skerry.config import IslandsConfig
from skerry.islands.link import Link
from skerry.islands.merge import GlobalWeights, MergedRound


@pytest.fixture
def pool(project, tmp_path):
    del project["steps"]
    settings = changed(project, agent={"reward": low_share}, debug=True, rollout={"max_new_tokens": 3})
    with Processes(changed(settings, islands={"sync_every": 1, "lead_cap": 1}), tmp_path) as processes:
        yield processes


def zero_the_end(path, count=64):
    path.write_bytes(path.read_bytes()[:-count] + bytes(count))


def after_six_rounds(folder, merge):
    """With snapshots after rounds 2 and 4, pruned as a syncer does."""
    _, merged = started(folder, merge=merge)
    merged.restore([])
    rounds = [{str(round): 0.5, f"other-{round}": 0.3} for round in range(1, 7)]
    for round, shares in enumerate(rounds, 1):
        push(merged, str(round), round)
        push(merged, f"other-{round}", 10 + round)
        merged.merge(round, shares)
        if round in (2, 4):
            merged.snapshot(round)
            merged.snapshot_round = round
            merged.prune(set(), round - 2)
    return merged, [MergedRound(shares, IslandsConfig(merge=merge)) for shares in rounds]


def test_islands_with_a_frozen_router_merge(pool, model_of):
    pool.settings = changed(pool.settings, model=model_of("qwen2_moe"), trainer={"freeze_router": True})
    syncer = pool.syncer(rounds=2)
    island = pool.island("a")
    assert pool.ended(island) == [0], pool.log("a")
    assert pool.ended(syncer) == [0]
    start = load_file(f"{model_of('qwen2_moe')}/model.safetensors")
    final = weights(pool.folder / "syncer")
    assert final == weights(pool.folder / "a")
    unmoved = {name for name, tensor in start.items() if final[name] == tensor.numpy().tobytes()}
    assert unmoved >= {f"model.layers.{layer}.mlp.gate.weight" for layer in (0, 1)}
    assert "model.layers.0.mlp.shared_expert.up_proj.weight" not in unmoved


def test_the_syncer_loads_the_model_that_tasks_with_images_make_its_islands_load(pool, model_of, tmp_path):
    # Without images, Qwen3.5 loads as a model of text alone. Its own processor would need torchvision.
    folder = shutil.copytree(model_of("gemma3_vision"), tmp_path / "model")
    text = tiny.COMMON | {"vocab_size": 320, "head_dim": 8, "layer_types": ["full_attention"] * 2}
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=tower | {"num_position_embeddings": 16})
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    Image.new("RGB", (16, 16)).save(tmp_path / "black.png")
    Path(pool.settings["data"]["train"]).write_text('{"prompt": "What?", "image": "black.png"}')
    pool.settings = changed(pool.settings, model=str(folder))
    pool.syncer(rounds=1)
    held = load_file(pool.folder / "syncer/rounds/snapshot-000000.safetensors")
    trained = [name for name, _ in tiny.plain(folder).named_parameters() if ".visual." not in name]
    assert {name for name in held if ".visual." not in name} == {f"weights/{name}" for name in trained}


def test_an_island_that_trains_other_parameters_than_its_pool_is_told_which(model_of, tmp_path):
    frozen = reference.trainer(model_of("qwen2_moe"), freeze_router=True)
    save_file({f"weights/{name}": tensor.contiguous() for name, tensor in frozen.weights()}, tmp_path / "snapshot")
    with pytest.raises(skerry.UsageError, match=r"mlp\.gate\.weight is not trained there"):
        reference.trainer(model_of("qwen2_moe")).base_weights.reset(tmp_path / "snapshot")


@pytest.mark.parametrize("merge", ["average", "nesterov"])
@pytest.mark.parametrize(
    ("file", "is_exact"),
    [
        ("rounds/snapshot-000004", True),
        ("rounds/change-000005", True),
        ("rounds/state-000004", False),
        ("pushes/5", False),
    ],
)
def test_a_syncer_restarts_with_the_same_weights_whichever_file_is_damaged(tmp_path, merge, file, is_exact):
    unbroken, rounds = after_six_rounds(tmp_path, merge)
    zero_the_end(tmp_path / f"{file}.safetensors")
    _, restarted = started(tmp_path, merge=merge)
    broadcast = restarted.restore(rounds)
    assert restarted.digest() == unbroken.digest()
    assert [text.split()[0] for text in broadcast] == [f"{file.partition('/')[2]}.safetensors"]
    assert started(tmp_path, merge=merge)[1].restore(rounds) == []
    push(unbroken, "7", 7)
    for each in (unbroken, restarted):
        each.merge(7, {"7": 0.5})
    assert (restarted.digest() == unbroken.digest()) == is_exact


def test_a_syncer_that_cannot_rebuild_its_weights_does_not_start(tmp_path):
    _, rounds = after_six_rounds(tmp_path, "average")
    for file in ("snapshot-000004", "change-000003"):
        zero_the_end(tmp_path / f"rounds/{file}.safetensors")
    with pytest.raises(skerry.RunError, match=r"snapshot-000004\.safetensors is damaged"):
        started(tmp_path)[1].restore(rounds)


def test_a_damaged_push_is_not_merged_and_a_download_that_does_not_fit_is_one_line(pool, tmp_path, monkeypatch):
    start = {name: tensor.detach() for name, tensor in tiny.plain(pool.settings["model"]).named_parameters()}
    good = {name: torch.full_like(tensor, 7 / 1024) for name, tensor in start.items()}
    monkeypatch.setenv("SKERRY_TOKEN", TOKEN)
    pool.syncer(rounds=9, quorum=2)

    async def main():
        async with Scripted(pool, "first") as first, Scripted(pool, "second") as second:
            for island in (first, second):
                await island.join()
                await island.push(encoded(good, tmp_path), await island.lease(2))
                if island is first:
                    zero_the_end(next((pool.folder / "syncer/pushes").glob("*.safetensors")))
            assert list(pool.wait_for("round_merged")["shares"].values()) == [0.0, 0.5]
            link = Link(IslandsConfig(syncer=pool.url, name="first"), print)
            first.push_async_callback(link.close)
            with files_of_at_most(60_000), pytest.raises(skerry.RunError, match="download: File too large"):
                await link.download(first.session, "snapshot", 0, tmp_path / "download")

    asyncio.run(main())
    assert "A push of first was damaged" in notices(pool.folder / "syncer")


def test_an_island_takes_no_damaged_weights_until_the_syncer_has_repaired_them(pool):
    assert pool.ended(pool.syncer(rounds=1), pool.island("a")) == [0, 0]
    syncer = pool.syncer(rounds=2)
    zero_the_end(pool.folder / "syncer/rounds/snapshot-000001.safetensors")
    assert pool.ended(pool.island("b")) == [1]
    assert "its snapshot of round 1 is damaged" in pool.log("b")
    syncer.kill()
    syncer.join()
    assert pool.ended(pool.syncer(rounds=2, lease=2.0), pool.island("b")) == [0, 0]
    assert "rebuilt exactly" in notices(pool.folder / "syncer")
    assert weights(pool.folder / "b") == weights(pool.folder / "syncer")


def test_a_full_disk_ends_a_merge_with_one_line_and_no_partial_file(tmp_path):
    merged = GlobalWeights({"weight": torch.ones(10**5)}, IslandsConfig(), tmp_path)
    with files_of_at_most(10**5), pytest.raises(skerry.RunError, match=r"snapshot-000000\.safetensors: File too large"):
        merged.restore([])
    assert not list((tmp_path / "rounds").iterdir())


def test_a_syncer_whose_folder_was_replaced_leaves_the_new_one_alone(tmp_path):
    folder = tmp_path / "syncer"
    folder.mkdir()
    with (folder / ".lock").open("w"):
        _, old = started(folder)
        shutil.rmtree(folder)
        folder.mkdir()
        started(folder)
        with pytest.raises(skerry.RunError, match="deleted or moved"):
            old.snapshot(0)
    assert not list((folder / "rounds").iterdir())
