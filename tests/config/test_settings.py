"""Settings from files and flags, and the message for each mistake."""

import json
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
from whole_runs import as_file, changed

import skerry
from skerry import cli
from skerry.config import Source, loading
from skerry.data import sources
from skerry.run.folder import write_settings
from skerry.run.inputs import Inputs

ROOT = Path(__file__).parents[2]
IMPORTS_TORCH = "import sys, skerry.cli as c\ntry: c.main(sys.argv[1:])\nfinally: print('torch' in sys.modules)"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rollout.group_sise 4", 'no setting "rollout.group_sise". Did you mean "rollout.group_size"?'),
        ("--lr 0.1", 'Did you mean "optimizer.lr"?'),
        ("--optimiser.lr 0.1", 'Did you mean "optimizer"?'),
        ("--steps many", "steps = 'many': it should be a valid integer"),
        ("--steps 0", "greater than 0"),
        ("--optimizer.lr nan", "finite"),
        ("--steps", "--steps needs a value"),
        ("--rollout.temperature 0", "greater than 0"),
        ("--rollout.top_k 4", "rollout.top_k is refused"),
        ("--rollout.top_p 0.5", "For evaluation, set eval.top_p"),
        ("--rollout.group_size 1", "at least 2"),
        ("--algorithm.clip_ratio [0.2,0.28]", "must bracket 1"),
        ("--data.train trian.jsonl", 'No such file or directory. Did you mean "train.jsonl"?'),
        ("--data.prompt promt", 'line 1: no column "promt" (found: prompt, answer). Set data.prompt = "prompt".'),
        ("--agent.reward exact --data.answer anser", 'Set data.answer = "answer".'),
        ("--agent.reward maths", 'Did you mean "math"?'),
        ("--agent.reward reward.py:low_share", 'Did you mean "rewards.py"?'),
        ("--agent.reward rewards.py:lo_share", 'has no function "lo_share". Did you mean "low_share"?'),
        ("--agent.reward nowhere:score", "No module named 'nowhere'"),
        ("--agent.args.scale 2", 'none of your functions takes "scale"'),
        ("--model ./nowhere", "there is no such folder"),
        ("--model .", "this folder has no config.json"),
        ("--model nobody/nothing", 'model = "nobody/nothing": cannot load its config'),
        ("--chat_template chat.jinja", "chat_template: cannot read it"),
        ("--rollout.max_context_tokens 99999", "the model has 4096 positions"),
        ("--device cuda:99", "torch sees"),
        ("--output train.jsonl", "cannot write"),
        ("--replay .", "is not a run's folder"),
    ],
)
def test_a_mistake_gives_one_message_and_exit_2_before_the_model_loads(project, flags, message, capsys, monkeypatch):
    monkeypatch.chdir(Path(project["output"]).parent)
    monkeypatch.setattr("skerry.models.loading.load_model", lambda _: pytest.fail("the model was loaded"))
    assert cli.main(["train", as_file(project), *flags.split()]) == 2
    output, errors = capsys.readouterr()
    assert (output, errors.count("skerry: "), errors[:8]) == ("", 1, "skerry: ")
    assert message in errors


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"model = ", "not valid TOML"), ('model = "m"'.encode("utf-16"), "not UTF-8"), (b"", '"model" is required')],
)
def test_a_bad_config_file_is_named_with_the_cause(tmp_path, content, message):
    (tmp_path / "c.toml").write_bytes(content)
    with pytest.raises(skerry.UsageError, match=f"c.toml: .*{message}"):
        loading.load(tmp_path / "c.toml")


def test_a_config_with_a_byte_order_mark_and_crlf_is_the_clean_one(project):
    path = Path(as_file(project))
    clean = loading.load(path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert loading.load(path) == clean


def test_paths_in_the_file_are_relative_to_it_and_those_in_flags_to_the_shell(project, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    path = as_file(project, data={"train": "train.jsonl"}, agent={"reward": "rewards.py:low_share"})
    config = loading.load(path, {"data.eval": "test.jsonl", "data.system": "007", "rollout.stop": "1"})
    assert config.data.train[0].path == str(tmp_path / "train.jsonl")
    assert config.agent.reward["low_share"].fn == f"{tmp_path / 'rewards.py'}:low_share"
    assert (config.data.eval["test"].path, config.data.system, config.rollout.stop) == (
        str(ROOT / "test.jsonl"),
        "007",
        ["1"],
    )


def test_the_config_that_a_run_writes_reads_back_the_same(project, tmp_path):
    config = loading.load(changed(project, data={"eval": project["data"]["train"]}, rollout={"stop": "\n"}))
    write_settings(tmp_path, config)
    assert loading.load(tmp_path / "config.toml") == config


def test_help_lists_every_setting_and_neither_it_nor_a_mistake_waits_for_torch(project):
    def printed(*arguments):
        return subprocess.run([sys.executable, "-c", IMPORTS_TORCH, *arguments], capture_output=True, text=True).stdout

    listing = printed("train", "--help")
    assert all(f"--{key}" in listing and meaning for key, _, meaning in loading.described())
    assert listing.endswith("False\n")
    assert printed("train", as_file(project), "--data.prompt", "question") == "False\n"


def test_the_settings_page_is_current():
    written = subprocess.run(
        [sys.executable, ROOT / "docs/write_settings.py"], capture_output=True, text=True, check=True
    )
    assert (ROOT / "docs/settings.md").read_text() == written.stdout, "run `make docs`"


def test_the_gsm8k_example_names_the_hub_and_takes_a_folder_by_flag(tmp_path, model_of):
    example = str(ROOT / "examples/gsm8k.toml")
    assert loading.load(example).data.train == [Source(path="openai/gsm8k", subset="main")]
    for split in ("train", "test"):
        (tmp_path / f"{split}.jsonl").write_text(json.dumps({"question": f"{split}?", "answer": "1 + 1\n#### 2"}))
    flags = {"data.train": tmp_path, "data.eval": tmp_path, "model": model_of("llama"), "output": tmp_path / "run"}
    flags |= {"steps": 1, "rollout.max_new_tokens": 4, "agent.workers": 1}
    assert cli.main(["train", example, *(f"--{key}={value}" for key, value in flags.items())]) == 0
    for is_eval, question in ((False, "train?"), (True, "test?")):
        assert {e["task"]["question"] for e in skerry.episodes(tmp_path / "run", eval=is_eval)} == {question}


def test_the_gsm8k_examples_hub_id_is_read_by_subset_and_split(tmp_path, monkeypatch):
    """The datasets library takes a folder of the hub's layout for the repository of that name."""
    config = loading.load(ROOT / "examples/gsm8k.toml")
    files = [{"split": split, "path": f"main/{split}-*"} for split in ("train", "test")]
    for split in ("train", "test"):
        table = datasets.Dataset.from_dict({"question": [f"{split}?"], "answer": ["#### 2"]})
        table.to_parquet(tmp_path / f"openai/gsm8k/main/{split}-00000-of-00001.parquet")
    card = {"configs": [{"config_name": name, "data_files": files} for name in ("socratic", "main")]}
    (tmp_path / "openai/gsm8k/README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    inputs = Inputs(config, training=True)
    assert [tasks.task(0, 0).prompt for tasks in (*inputs.train_sets, inputs.eval_sets["test"])] == ["train?", "test?"]


def test_a_hub_id_that_does_not_load_is_a_usage_error():
    with pytest.raises(skerry.UsageError, match="no such file or folder, and it did not load from the hub"):
        sources.read(Source(path="nobody/nothing"), "data.train", "train")
