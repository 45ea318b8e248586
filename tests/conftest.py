import functools
import importlib
import json
import os

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("pair_runs")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """The folder of a family's tiny model."""
    import tiny  # here, so that the scheduler's tests do not wait for torch

    return functools.cache(lambda family: tiny.save(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def wide_model(tmp_path_factory):
    """The folder of a Llama that is just wide enough for the compiled loops."""
    import tiny

    return tiny.save(tmp_path_factory.mktemp("wide"), hidden_size=256, intermediate_size=256, initializer_range=0.05)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def short_prefixes(monkeypatch):
    """Every prefix that spans micro-batches is computed once for them, however little that saves."""
    monkeypatch.setattr("skerry.training.packing.PREFIX_SAVING", {"cpu": 1, "cuda": 1})


@pytest.fixture(scope="session")
def server_settings(request, tmp_path_factory):
    """The [engine] section for a server that Skerry starts."""
    import stand_in

    backend, _, python = request.config.getoption("server").partition("=")
    python = os.path.abspath(python) if python else stand_in.as_python(tmp_path_factory.mktemp("python"))
    on_cpu = {"sglang": ["--attention-backend=torch_native", "--max-total-tokens=16384"], "vllm": []}
    return {"backend": backend, "python": python, "args": on_cpu[backend]}


def pytest_addoption(parser):
    parser.addoption("--agents", help="the folder with Codex and mini-swe-agent: make test-agents")
    parser.addoption("--server", default="sglang", help="BACKEND=PYTHON, for a real server in place of the stand-in")
    parser.addoption("--repeat", type=int, default=1, help="run each test this many times")
    parser.addoption("--nodes", action="store_true", help="also run the test that makes network namespaces")
    parser.addoption("--kills", type=int, default=6, help="how many times test_kills.py kills a run")
    parser.addoption("--all-pairs", action="store_true", help="run every case of test_pairs.py, not only the quick")
    parser.addoption("--pairs-seed", type=int, default=0, help="the seed from which those cases are generated")
    parser.addoption("--rewrite-logs", action="store_true", help="take what the code does now as the golden event logs")


def pytest_generate_tests(metafunc):
    if (count := metafunc.config.getoption("repeat")) > 1:
        metafunc.fixturenames.append("repetition")
        metafunc.parametrize("repetition", range(count))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not importlib.import_module("torch").cuda.is_available():
        pytest.skip("no GPU")
    if item.get_closest_marker("nodes") and not item.config.getoption("nodes"):
        pytest.skip("it needs root: make test-nodes")


REWARDS = """
def low_share(content):
    return sum(ord(letter) < 128 for letter in content) / 8
"""


@pytest.fixture
def project(tmp_path, model_of):
    """A folder with tasks and a reward, and the settings of a small run on them."""
    rows = [{"prompt": f"Task {index}", "answer": index} for index in range(8)]
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "rewards.py").write_text(REWARDS)
    return {
        "model": model_of("llama"),
        "output": str(tmp_path / "run"),
        "steps": 2,
        "device": "cpu",
        "precision": "fp32",
        "data": {"train": str(tmp_path / "train.jsonl")},
        "agent": {"reward": f"{tmp_path / 'rewards.py'}:low_share"},
        "rollout": {"groups_per_step": 2, "group_size": 4, "max_new_tokens": 8},
        "optimizer": {"lr": 1e-3},
    }
