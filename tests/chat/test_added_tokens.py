"""A tokenizer with a token that the model's embedding has no row for."""

import json
from pathlib import Path

import pytest
import tiny
from whole_runs import changed, column, low_share

import skerry

CAUSE = r"^[^\n]*the token '<added>' \(id 260\).*only 260 rows.*resize_token_embeddings[^\n]*$"


@pytest.fixture(scope="module")
def unresized(tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("unresized"))
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<fits>", "<added>"])
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def project(project, unresized):
    return changed(project, model=unresized, agent={"reward": low_share}, debug=True, data={"shuffle": False})


def with_second_row(project, **row):
    path = Path(project["data"]["train"])
    rows = [{"prompt": "Plain <fits>", "answer": "1"}, {"prompt": "Task", "answer": "2"} | row]
    path.write_text("".join(json.dumps(each) + "\n" for each in rows))
    return project


@pytest.mark.parametrize("command", [skerry.train, skerry.sft, skerry.evaluate, skerry.check])
def test_a_prompt_with_the_token_stops_every_command_with_the_cause(project, command):
    project = with_second_row(project, prompt="Say <added>")
    if command is skerry.evaluate:
        project = changed(project, data={"eval": project["data"]["train"]})
    with pytest.raises(skerry.UsageError, match=CAUSE):
        command(project)


def test_a_written_reply_with_the_token_stops_supervised_training(project):
    with pytest.raises(skerry.UsageError, match=CAUSE):
        skerry.sft(with_second_row(project, answer="It is <added>"))


def test_a_token_that_is_never_used_does_no_harm(project):
    assert len(column(skerry.train(with_second_row(project)), "train/lr")) == 2
