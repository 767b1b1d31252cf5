"""The labelling page: in a real browser against a real run, and its server alone."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from toy import checkpoint, lines

import errl_ppo_atari as errl
from tools import label

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
FLAGS = "--run-dir run --num-envs 16 --num-steps 200 --max-episode-steps 200 --num-threads 1".split()
FLAGS += "--label-budget 6 --round-size 6".split()
FROM_THE_PAGE = {"Origin": "http://localhost"}


def until(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


@pytest.fixture
def start():
    """Starts the training command, always on one port, and returns it with the address that it printed."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        env = os.environ | {"LABEL_PORT": str(probe.getsockname()[1])}
    processes = []

    def start(*flags):
        with open("said", "w") as said:
            words = [sys.executable, errl.__file__, *FLAGS, "--judge", f"{label.__file__}:person", *flags]
            processes.append(subprocess.Popen(words, env=env, stderr=said))
        return processes[-1], until(lambda: re.search(r"labelling page: (\S+)\n", Path("said").read_text()))[1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def verdicts():
    return [line["verdict"] for line in lines("labels")] if Path("run/labels.jsonl").exists() else []


@pytest.mark.skipif(not CHROMIUM and "CI" not in os.environ, reason="needs Chromium")
def test_a_person_answers_by_key_and_mouse_undoes_and_survives_reloads_tabs_and_kill_9(start):
    expect.set_options(timeout=120_000)
    process, address = start()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        page, other, requests, errors = browser.new_page(), browser.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(address)

        def question(left, tab=page):
            expect(tab.locator("#left")).to_contain_text(f"answers left: {left},")
            expect(tab.get_by_role("button", name="Left")).to_be_enabled()

        def times():
            return np.array(page.locator("video").evaluate_all("videos => videos.map(v => v.currentTime)"))

        question(6)
        until(lambda: (times() > 0.3).all())
        assert page.locator("video").evaluate_all("videos => videos.map(v => v.videoWidth)") == [160, 160]
        expect(page.locator(".stills img")).to_have_count(16)
        page.keyboard.press("p")
        page.get_by_role("button", name="Go to 0:10").first.click()
        page.get_by_label("Time in the right game").fill("7")
        assert times() == pytest.approx([10, 7])
        page.keyboard.press("+")
        assert page.locator("video").evaluate_all("videos => videos.map(v => v.playbackRate)") == [2, 2]
        page.keyboard.press("ArrowLeft")

        question(5)
        page.keyboard.press("ArrowLeft")
        page.get_by_role("button", name="Undo").click()
        question(5)
        page.get_by_role("button", name="Right").dblclick()

        question(4)
        other.goto(address)
        question(4, other)
        page.keyboard.press("ArrowUp")
        expect(page.locator("#status")).to_contain_text("You answered: Draw")
        other.keyboard.press("ArrowRight")
        other.close()
        page.reload()

        question(3)
        page.get_by_role("button", name="Cannot tell").click()
        expect(page.locator("#status")).to_contain_text("You answered")
        process.kill()  # while the answer can still be taken back
        expect(page.locator("#status")).to_contain_text("ended or stopped")
        process, _ = start("--resume")

        question(2)
        assert "waiting for your answer to question 5" in Path("said").read_text()
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) == 129 and verdicts() == [1, 0, 0.5, None]
    assert [verdict for _, _, verdict, _ in checkpoint()["kept"]["answers"]] == [1, 0, 0.5]
    assert not errors and all(url.removeprefix("blob:").startswith(address) for url in requests)


def test_ctrl_c_while_nobody_answers_saves_at_once(start):
    process, _ = start()
    until(lambda: "waiting for your answer to question 1" in Path("said").read_text())
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130 and checkpoint()["step"] == 3200
    assert len(lines("pending")) == 6 and verdicts() == [] and "Traceback" not in Path("said").read_text()


@pytest.fixture
def served(monkeypatch):
    monkeypatch.setenv("LABEL_PORT", "0")
    monkeypatch.setattr(label, "UNDO_SECONDS", 1)
    args, person = errl.Args(run_dir=".", label_budget=9, num_envs=2, num_threads=1), label.Person()
    person.prepare(args)
    envs = errl.Atari(args, np.random.default_rng(0))
    games = [stretch.game for stretch in errl.play(envs, errl.Agent(args, 6), 30).stretches]
    return person, label.make_app(person).test_client(), games


def test_only_the_page_itself_may_answer_and_only_the_open_question_once(served):
    person, client, games = served
    with ThreadPoolExecutor() as pool:
        verdict = pool.submit(person, *games)
        url = f"/answer/{until(lambda: client.get('/state').json['question'])}"
        refused = [
            client.post(f"{url}/left"),
            client.post(f"{url}/left", headers={"Origin": "http://localhost:9"}),
            client.post(f"{url}/left", headers={"Origin": "http://example.com", "Host": "example.com"}),
            client.post("/answer/old/left", headers=FROM_THE_PAGE),
            client.post(f"{url}/undo", headers=FROM_THE_PAGE),
        ]
        tunnel = {"Origin": "http://localhost:9000", "Host": "localhost:9000"}
        first, second = client.post(f"{url}/right", headers=tunnel), client.post(f"{url}/left", headers=FROM_THE_PAGE)
    assert [response.status_code for response in refused] == [403, 403, 400, 409, 409]
    assert (first.status_code, second.status_code, verdict.result()) == (204, 409, 0)
    assert "frame-ancestors 'none'" in first.headers["Content-Security-Policy"]


def test_a_pair_that_does_not_replay_takes_no_answer(served):
    person, _, (a, b) = served
    with pytest.raises(RuntimeError, match="cannot be shown.*checksum"):
        person(a, replace(b, checksum=0))


def test_no_budget_or_a_busy_port_is_refused_before_the_run_starts(monkeypatch):
    with pytest.raises(errl.RunError, match="needs a --label-budget"):
        errl.train(errl.Args(judge=f"{label.__file__}:person"))
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(errl.RunError, match="set LABEL_PORT"):
        monkeypatch.setenv("LABEL_PORT", str(busy.getsockname()[1]))
        errl.train(errl.Args(judge=f"{label.__file__}:person", label_budget=5))
    assert not os.listdir()


def test_the_scripts_start_without_the_tools_packages():
    block = "import sys; sys.modules.update(dict.fromkeys(['flask', 'av', 'scipy', 'submitit', 'tools']))"
    program = f"{block}; import errl_ppo_atari, pbrl_ppo_atari as p; p.main()"
    result = subprocess.run(
        [sys.executable, "-c", program, "--help"], cwd=Path(errl.__file__).parent, capture_output=True
    )
    assert result.returncode == 0 and b"--labels-from" in result.stdout
