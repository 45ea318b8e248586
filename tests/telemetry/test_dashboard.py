"""The page in headless Chromium, on real runs."""

import contextlib
import http.client
import shutil
from pathlib import Path

import pytest
from anyio.from_thread import start_blocking_portal
from playwright.sync_api import expect, sync_playwright
from pools import Processes
from whole_runs import changed, low_share, train

from skerry import cli
from skerry.engines.embedded.engine import EmbeddedEngine
from skerry.records import Turn
from skerry.telemetry.dashboard import queries, server

ATTACK = '</script><script>document.title="owned"</script><img src=x onerror="document.title=\'owned\'">'
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def chromium():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=[*QUIET, "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        )


@pytest.fixture
def page(chromium):
    """It fails the test if a script throws, or if anything is fetched from elsewhere."""
    page, faults = chromium.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on(
        "request",
        lambda request: request.url.startswith(("http://127.0.0.1:", "file:", "data:")) or faults.append(request.url),
    )
    yield page
    assert page.title() != "owned"
    page.close()
    assert not faults


@contextlib.contextmanager
def serving(*runs, port=0):
    """The URL of the dashboard of these runs, whose server runs on a thread."""
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(server.serving(list(runs), port)) as url:
        yield url


async def agent(session, seed, prompt):
    first = await session.chat([{"role": "user", "content": prompt}])
    await session.chat([{"role": "user", "content": f"A summary of {first}"}])
    return 1.0


async def picky(completions):
    return [
        None if index == 0 else {"reward": float(index), ATTACK: 2.0, "why": ATTACK}
        for index in range(len(completions))
    ]


@pytest.fixture
def hostile(project, monkeypatch):
    """A run whose model says a script, in two branches, and whose first episodes are dropped."""

    async def say(_, request):
        ids = list(ATTACK.encode())
        return Turn(request.context, ids, [-1.0] * len(ids), [0] * len(ids), "length")

    async def failing(completions):
        return [float("nan"), *(await picky(completions))[1:]]

    monkeypatch.setattr(EmbeddedEngine, "generate", say)
    return changed(
        project, steps=3, debug=True, agent={"run": agent, "reward": failing}, rollout={"max_new_tokens": 200}
    )


def assert_episodes_show_as_text(page):
    page.get_by_role("button", name="Episodes").click()
    cards = page.locator("article")
    expect(cards).to_have_count(4)
    expect(cards.first.locator("> .sampled.sampled")).to_have_text(f"assistant{ATTACK}")
    expect(cards.first).to_contain_text(f"{ATTACK} 2")
    expect(cards.first.locator("summary").first).to_have_text("Branch 1, which it left behind")
    expect(cards.last).to_contain_text("dropped: reward_error")
    page.get_by_role("button", name="Tokens").click()
    expect(cards.first.locator("pre.tokens")).to_have_count(2)
    assert "".join(cards.first.locator("pre.tokens").first.locator("mark").all_text_contents()) == ATTACK
    assert page.locator("main script, main img").count() == 0


def test_a_live_page_overlays_runs_follows_the_event_log_and_shows_model_text_as_text(page, hostile, tmp_path):
    first, second = train(hostile), train(hostile, steps=1, output=str(tmp_path / "second"))
    with serving(first, second) as url:
        page.goto(url)
        expect(page.locator(".chart").first.locator("path")).to_have_count(2)
        expect(page.locator(".finding").first).to_contain_text("Raise rollout.max_new_tokens")
        expect(page.locator(".ledger").last).to_contain_text("24 episodes startedtrained 18reward_error 6")
        expect(page.locator("#timeline rect")).to_have_count(6 + 3)
        train(hostile, steps=4)
        expect(page.locator(".tiles")).to_contain_text("Step 4 of 4")
        page.get_by_role("button", name="All curves").click()
        page.get_by_role("searchbox").press_sequentially("script")
        expect(page.locator(".chart h3")).to_have_text([f"rollout/reward/{ATTACK}"])
        assert_episodes_show_as_text(page)
        page.goto("about:blank")


def test_an_export_is_one_file_that_needs_no_server(page, hostile, tmp_path):
    run = train(hostile)
    assert cli.main(["dashboard", str(run), "--export", str(tmp_path / "report.html")]) == 0
    shutil.rmtree(run)
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator(".tiles")).to_contain_text("Step 3 of 3")
    assert_episodes_show_as_text(page)


def test_a_pool_shows_its_islands_and_its_joint_audit(page, project, tmp_path):
    (folder := tmp_path / "pool").mkdir()
    settings = changed(project, debug=True, agent={"reward": low_share}, islands={"rounds": 2, "quorum": 2})
    with Processes(settings, folder) as pool:
        assert pool.ended(pool.syncer(), pool.island("a"), pool.island("b")) == [0, 0, 0]
    with serving(folder) as url:
        page.goto(url)
        page.get_by_role("button", name="syncer").click()
        expect(page.locator("#islands")).to_contain_text("abMerges")
        expect(page.locator(".tiles")).to_contain_text("Round 2 of 2finished")
        expect(page.locator(".ledger")).to_have_count(3)
        page.goto("about:blank")


def test_the_server_only_reads_and_answers_only_to_its_own_name(project):
    with serving(train(project, steps=1, debug=True)) as url:

        def status(method, path, **headers):
            with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
                connection.request(method, path, headers=headers)
                return connection.getresponse().status

        assert status("GET", "/api/runs") == 200
        assert status("GET", "/api/runs", Host="elsewhere.example") == 403
        assert status("POST", "/api/runs") == 501
        assert status("GET", "/api/../config.toml") == status("GET", "/api/groups/7/1") == 404


def test_a_long_event_log_thins_only_the_curves_of_episodes(project, monkeypatch):
    run = Path(train(project, steps=4, debug=True))
    (whole,) = queries.Queries([run]).answer("runs")
    monkeypatch.setattr(queries, "WHOLLY_READ_BYTES", (run / "events.jsonl").stat().st_size // 2)
    (thin,) = queries.Queries([run]).answer("runs")
    assert thin["curves"]["rollout/raw_reward"] == whole["curves"]["rollout/raw_reward"][1::2]
    assert thin["curves"]["train/grad_norm"] == whole["curves"]["train/grad_norm"]
    assert (thin["step"], thin["audit"]) == (4, whole["audit"])
