"""The user's files: one version of them for each start, and all that works in an ordinary module."""

import asyncio
import importlib
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest
from in_workers import scored, scoring, write

from skerry.agents.setup import AgentSetup
from skerry.config import AgentConfig
from skerry.workers.functions import resolve
from skerry.workers.rpc import ProcessClient


@pytest.fixture(autouse=True)
def forget_imports(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
    shutil.rmtree(tmp_path)


def versioned(version):
    reward = f"""
        import importlib, inspect, multiprocessing, os, pathlib
        import eager_part

        def own():
            return {version}

        def score(completion):
            if completion == "crash":
                os._exit(1)
            if completion == "raise":
                raise ValueError("version {version}")
            import lazy_part
            from parts import inner
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                spawned = pool.apply(own)
            return {{
                "reward": own(),
                "eager": eager_part.VERSION,
                "lazy": lazy_part.VERSION,
                "inner": inner.VERSION,
                "computed": importlib.import_module("computed" + "_part").VERSION,
                "spawned": spawned,
                "source": int(inspect.getsource(own).split()[-1]),
                "data": int(pathlib.Path(__file__).with_name("data.txt").read_text()),
            }}
    """
    parts = ("eager_part.py", "lazy_part.py", "parts/inner.py", "computed_part.py")
    return {"edited.py": reward, "data.txt": "1"} | dict.fromkeys(parts, f"VERSION = {version}")


@pytest.mark.parametrize("form", ["file", "module", "function"])
def test_a_worker_that_restarts_after_an_edit_runs_the_code_of_the_start(tmp_path, form):
    write(tmp_path, versioned(1))
    if form != "file":
        sys.path.append(str(tmp_path))
    names = {"file": f"{tmp_path}/edited.py:score", "module": "edited:score"}
    reward = names.get(form) or importlib.import_module("edited").score

    async def main():
        async with scoring(reward=reward, workers=1) as score:
            write(tmp_path, versioned(22))
            if form == "module":
                (tmp_path / "eager_part.py").unlink()
            await score("crash")
            return await score(), await score("raise")

    episode, failed = asyncio.run(main())
    assert (len(episode.parts), set(episode.parts.values())) == (8, {1}), episode.error
    assert f'File "{tmp_path}/edited.py", line 12' in failed.error
    assert 'raise ValueError("version 1")' in failed.error


def test_the_next_start_in_the_same_process_sees_an_edit_to_an_imported_module(tmp_path):
    write(tmp_path, {"again.py": "from again_part import VALUE\ndef score(): return VALUE"})
    for value in (1, 2):
        write(tmp_path, {"again_part.py": f"VALUE = {value}"})
        assert scored(reward=f"{tmp_path}/again.py:score", debug=True)[0].reward == value


def test_a_rank_that_starts_after_an_edit_gets_the_loss_of_the_start(tmp_path):
    name = f"{tmp_path}/my_loss.py:loss"
    write(tmp_path, {"my_loss.py": "def loss(): return 1"})
    resolve(name, "algorithm.loss", {})
    write(tmp_path, {"my_loss.py": "def loss(): return 22"})

    async def main():
        host = await ProcessClient.start(resolve, name, "algorithm.loss", {})
        try:
            return await host.call(types.FunctionType.__call__)
        finally:
            await host.close()

    assert asyncio.run(main()) == 1


def test_a_module_that_a_reward_writes_itself_is_not_held_at_its_old_text(tmp_path):
    runner = """
        import importlib, pathlib, sys

        def score(completion):
            folder = pathlib.Path(__file__).with_name("attempt")
            (folder / "solution.py").write_text("VALUE = 1")
            sys.path.insert(0, str(folder))
            import solution, scratch
            pathlib.Path(scratch.__file__).write_text("VALUE = 2")
            return solution.VALUE + importlib.reload(scratch).VALUE
    """
    write(tmp_path, {"runner.py": runner} | dict.fromkeys(["solution.py", "scratch.py", "attempt/x"], "VALUE = 100"))
    assert scored(reward=f"{tmp_path}/runner.py:score")[0].reward == 3


def digest(**agent):
    return AgentSetup(AgentConfig(**agent), None, False).code_digest


def test_the_digest_follows_edits_to_the_code_and_nothing_else(tmp_path):
    files = {"judge.py": "def score():\n import rules\n return rules.A", "rules.py": "A = 1", "plot.py": ""}
    for folder in ("here", "there"):
        write(tmp_path / folder, files)
    first, reward = digest(reward=f"{tmp_path}/here/judge.py:score"), f"{tmp_path}/there/judge.py:score"
    assert digest(reward=reward) == first
    write(tmp_path / "there", {"plot.py": "print()"})
    assert digest(reward=reward) == first
    write(tmp_path / "there", {"rules.py": "A = 2"})
    second = digest(reward=reward)
    write(tmp_path / "there", {"judge.py": files["judge.py"] + " + 1"})
    assert len({first, second, digest(reward=reward)}) == 3


SCRIPT = """
    from skerry.agents.setup import AgentSetup
    from skerry.config import AgentConfig

    def is_polite(text):
        import manners
        return text in {"please", "thanks", "sorry"}

    def score(completion):
        return BONUS * is_polite(completion)

    def show():
        print(AgentSetup(AgentConfig(reward=score), None, False).code_digest)

    for BONUS in (1, 2):
        show()
    def is_polite(text):
        import manners
        return True
    show()
    open(__file__.replace("script.py", "manners.py"), "w").write("EDITED = True")
    show()
"""


def test_the_digest_of_a_scripts_function_is_the_same_in_another_process_and_folder(tmp_path):
    def digests(folder, hash_seed):
        write(folder, {"script.py": SCRIPT, "manners.py": ""})
        variables = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.check_output([sys.executable, folder / "script.py"], env=variables).split()

    first = digests(tmp_path / "here", "1")
    assert digests(tmp_path / "there", "2") == first
    assert len(set(first)) == 4


ORDINARY = """
    from __future__ import annotations
    import concurrent.futures, dataclasses, multiprocessing, pickle, typing
    import pydantic

    class Model(pydantic.BaseModel):
        point: Point

    @dataclasses.dataclass
    class Point:
        x: int
        unit: typing.ClassVar[str] = "m"

    def moved(point):
        return Point(point.x + 1)

    def score():
        point = pickle.loads(pickle.dumps(Model(point={"x": 1}))).point
        for method in ("fork", "spawn"):
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
                point = pool.submit(moved, point).result()
        return point.x
"""


@pytest.mark.parametrize("name", ["plain.py", "my-reward.v2.py", "json.py", "my.project/__init__.py"])
def test_a_files_classes_and_functions_can_be_pickled_and_sent_to_process_pools(tmp_path, name):
    write(tmp_path, {name: ORDINARY})
    (episode,) = scored(reward=f"{tmp_path / name}:score")
    assert episode.reward == 3, episode.error


BACK = "import {}\nSEEN = []\ndef score():\n    {}.note()\n    return len(SEEN)"
LAYOUTS = {
    "relative imports": {
        "pack/deep/main.py": "from ..base import ONE\ndef score():\n    from . import leaf\n    return ONE * leaf.ONE",
        "pack/__init__.py": "",
        "pack/deep/__init__.py": "",
        "pack/base.py": "ONE = 1",
        "pack/deep/leaf.py": "from pack.base import ONE",
    },
    "relative imports without __init__": {
        "loose/main.py": "from .base import ONE\ndef score(): return ONE",
        "loose/base.py": "ONE = 1",
    },
    "a package named like a library": {
        "pydantic/main.py": "import pydantic.base\ndef score(): return pydantic.base.ONE",
        "pydantic/__init__.py": "",
        "pydantic/base.py": "ONE = 1",
    },
    "a sibling that imports it back": {
        "main.py": BACK.format("sibling", "sibling"),
        "sibling.py": "def note():\n    import main\n    main.SEEN.append(1)",
    },
    "the same in a package": {
        "pack/main.py": BACK.format("sibling", "sibling"),
        "pack/sibling.py": "def note():\n    from .main import SEEN\n    SEEN.append(1)",
        "pack/__init__.py": "",
    },
    "the same under a standard name": {
        "code.py": BACK.format("sibling", "sibling"),
        "sibling.py": "def note():\n    import code\n    code.SEEN.append(1)",
    },
    "neighbours named like libraries": {
        "main.py": "import math, psutil\nfrom secrets import ONE\ndef score(): return math.floor(ONE * psutil.ONE)",
        "secrets.py": "ONE = 1",
        "psutil.py": "ONE = 1",
        "math.py": "def another_reward(): ...",
    },
    "a file that wraps the library of its name": {
        "psutil.py": "import psutil\nfrom psutil import pid_exists\ndef score(): return pid_exists(psutil.pids()[0])",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_imports_mean_what_they_do_in_ordinary_python(tmp_path, layout):
    write(tmp_path, LAYOUTS[layout])
    (episode,) = scored(reward=f"{tmp_path / next(iter(LAYOUTS[layout]))}:score")
    assert episode.reward == 1, episode.error


def test_files_of_one_name_in_two_folders_each_get_their_own_neighbours(tmp_path):
    main = "import pickle, twin_part\nclass Box: ...\ndef score():\n pickle.dumps(Box())\n return twin_part.VALUE"
    for folder, value in (("a", 1), ("b", 2)):
        write(tmp_path / folder, {"twin.py": main, "twin_part.py": f"VALUE = {value}"})
    (episode,) = scored(reward={name: f"{tmp_path / name}/twin.py:score" for name in "ab"})
    assert episode.parts == {"a": 1, "b": 2}, episode.error


def test_a_module_is_found_in_the_working_folder(tmp_path, monkeypatch):
    write(tmp_path, {"nearby/graders.py": "from nearby.base import ONE\ndef score(): return ONE"})
    write(tmp_path, {"nearby/base.py": "ONE = 1"})
    monkeypatch.chdir(tmp_path)
    sys.path[:] = filter(None, sys.path)
    assert scored(reward="nearby.graders:score")[0].reward == 1


def test_a_file_named_like_a_library_hides_nothing_from_other_code(tmp_path):
    write(tmp_path, {"colorsys.py": "def score(): return 1"})
    assert scored(reward=f"{tmp_path}/colorsys.py:score", debug=True)[0].reward == 1
    assert not Path(importlib.import_module("colorsys").__file__).is_relative_to(tmp_path)
