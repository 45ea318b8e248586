"""The manual's examples, links and settings. Blocks titled "run" are run, with a tiny model."""

import ast
import re
import shlex
import tomllib
from pathlib import Path

import pytest

from skerry import cli
from skerry.config import loading

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    return re.findall(r'^```(\w*)(?: title="(.*)")?\n((?s:.*?))^```', page.read_text(encoding="utf-8"), re.MULTILINE)


def commands(text):
    """The arguments of each `skerry` command in a block of shell."""
    lines = [shlex.split(line.rstrip("\\"), comments=True) for line in text.splitlines()]
    return [words[1:] for words in lines if words[:1] == ["skerry"]]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(title for _, title, _ in blocks(page))], ids=lambda p: p.name
)
def test_a_pages_walk_through_runs(page, tmp_path, monkeypatch, model_of):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # as for a script in that folder
    for language, title, text in blocks(page):
        text = text.replace(MODEL, model_of("llama"))
        if title not in ("", "run"):
            Path(title).write_text(text)
        elif title and language == "python":
            exec(text, {"__name__": "__main__"})
        for words in commands(text) if (title, language) == ("run", "sh") else ():
            assert cli.main(words) == 0
            for config in tmp_path.glob("*/config.toml"):
                config.write_text(
                    config.read_text().replace(MODEL, model_of("llama")).replace("steps = 12", "steps = 2")
                )
    assert list(tmp_path.rglob("model/model.safetensors"))


@each_page
def test_every_other_example_is_valid(page):
    settings = dict(loading.fields())
    for language, _, text in blocks(page):
        if language == "toml":
            assert loading.load({"model": "m"} | tomllib.loads(text))
        elif language == "python":
            assert ast.parse(text).body
        for words in commands(text) if language == "sh" else ():
            words, flags = cli._split_flags(words) if words[0] in cli.WITH_SETTINGS else (words, {})
            assert cli._parser().parse_args(words).command
            assert flags.keys() - set(cli.PLAN_OPTIONS if words[0] == "plan" else ()) <= settings.keys()


@each_page
def test_links_and_named_settings_exist(page):
    text, settings = page.read_text(encoding="utf-8"), dict(loading.fields())
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        other = page.parent / (target or page.name)
        assert other.exists()
        headings = re.findall(r"^#+ (.*)", other.read_text(encoding="utf-8"), re.MULTILINE) if anchor else ()
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ]
    sections = "|".join({key.partition(".")[0] for key in settings if "." in key})
    named = {*re.findall(rf"`((?:{sections})\.(?!py\b|json|toml)\w+)[` ]", text)}
    assert page.name == "migrating.md" or named <= settings.keys()
