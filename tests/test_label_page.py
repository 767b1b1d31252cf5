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
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from toy import checkpoint, lines

import errl_ppo_atari as errl
import pbrl_ppo_atari as pbrl
from tools import label

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
FLAGS = "--run-dir run --num-envs 16 --num-steps 160 --max-episode-steps 160 --num-threads 1".split()
FLAGS += "--label-budget 6 --round-size 6".split()
FROM_THE_PAGE = {"Origin": "http://localhost"}
QUESTION = "Which <b>rally</b> was longer?"


def until(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


@pytest.fixture
def start():
    """Starts the training command, always on one port, and returns it with the address that it printed."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        env = os.environ | {"LABEL_PORT": str(probe.getsockname()[1])}
    processes = []

    def start(*flags, **variables):
        with open("said", "w") as said:
            words = [sys.executable, errl.__file__, *FLAGS, "--judge", f"{label.__file__}:person", *flags]
            processes.append(subprocess.Popen(words, env=env | variables, stderr=said))
        return processes[-1], until(lambda: re.search(r"labelling page: (\S+)\n", Path("said").read_text()))[1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def verdicts():
    return {line["question"]: line["verdict"] for line in lines("labels")} if Path("run/labels.jsonl").exists() else {}


def learned():
    return {number: match[2] for number, match in checkpoint()["kept"]["answers"].items()}


def look(page, name):
    """Checks that the page fits each screen. SCREENSHOTS names a folder for pictures of it."""
    for width, height in (375, 553), (667, 331), (1200, 800):
        page.set_viewport_size({"width": width, "height": height})
        for element in page.locator("#films canvas, #answers button, #playback > *, #undo, #command").all():
            if box := element.bounding_box():
                assert 0 <= box["x"] <= width - box["width"] and 0 <= box["y"] <= height - box["height"]
                assert min(box["width"], box["height"]) > 24
        if "SCREENSHOTS" in os.environ:
            page.screenshot(path=f"{os.environ['SCREENSHOTS']}/{name}-{width}.png")


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM and "CI" not in os.environ, reason="needs Chromium")
def test_a_person_answers_quickly_undoes_across_pairs_and_reaches_each_ending(start):
    expect.set_options(timeout=120_000)
    process, address = start(LABEL_QUESTION=QUESTION)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET).new_page()
        requests, errors = [], []
        page.add_init_script("delete window.MediaSource")
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(address)
        status, slider, speed = page.locator("#status"), page.locator("#slider"), page.get_by_label("Speed")

        def at(number, *keys):
            expect(page.locator("body")).to_have_attribute("data-playing", str(number))
            for key in keys:
                page.keyboard.press(key)

        def picture():
            return page.evaluate("document.querySelector('canvas').toDataURL()")

        at(1)
        first = picture()
        until(lambda: picture() != first)
        expect(page.locator("h1")).to_have_text(QUESTION)
        expect(page.locator("#help")).to_contain_text("the green paddle on the right")
        look(page, "pair")
        at(1, "e")
        expect(page.locator("#films figcaption")).to_have_text(["The end"] * 2)
        slider.focus()
        at(1, "ArrowLeft", "ArrowLeft")
        expect(slider).to_have_value("158")
        speed.focus()
        at(1, "ArrowDown", "+")
        expect(speed).to_have_value("4")
        page.get_by_role("button", name="Slower").click()
        expect(speed).to_have_value("2")
        at(1, "e", "p")
        until(lambda: 0 < int(slider.input_value()) < 160)  # Play starts again at the end
        assert verdicts() == {}

        at(1, "ArrowLeft")
        at(2, "ArrowLeft")
        at(3, "ArrowLeft", "u", "u")
        at(2, "ArrowRight")
        at(3)
        page.get_by_role("button", name="Draw").dblclick(delay=100)
        at(4)
        page.reload()
        at(4, "ArrowDown")
        at(5)
        process.kill()
        expect(status).to_contain_text("Disconnected")
        page.keyboard.press("ArrowLeft")
        expect(status).to_contain_text("That answer did not get through")
        look(page, "disconnected")
        assert verdicts() == {1: 1, 2: 0, 3: 0.5, 4: None}

        process, _ = start("--resume")
        at(5, "u")
        at(4, "ArrowUp")
        at(5, "ArrowLeft")
        at(6, "ArrowLeft")
        expect(status).to_contain_text("No more questions are due")
        expect(page.locator("#events")).to_contain_text("RAM byte")
        expect(page.locator("#latest")).to_be_visible()
        expect(page.locator("#latest figcaption")).to_be_empty()
        look(page, "training")
        page.keyboard.press("u")  # an answer that the critic has trained on
        at(6)
        until(lambda: "waiting for 1 answers" in Path("said").read_text())
        process.send_signal(signal.SIGHUP)
        expect(status).to_contain_text("Stopped")
        expect(page.locator("#command")).to_contain_text("errl_ppo_atari.py --resume --run-dir run")
        look(page, "stopped")
        assert process.wait(60) == 129 and verdicts() == learned() == {1: 1, 2: 0, 3: 0.5, 4: 0.5, 5: 1}

        last_iteration = ["--resume", "--total-timesteps", str(checkpoint()["step"] + 1)]
        Path("run/learned.tmp").mkdir()  # so that the run cannot write its last file
        process, _ = start(*last_iteration)
        at(6, "ArrowRight")
        expect(status).to_contain_text("The run failed")
        expect(page.locator("#cause")).to_contain_text("cannot write run/learned.txt")
        look(page, "failed")
        assert process.wait(60) == 2

        Path("run/learned.tmp").rmdir()
        process, _ = start("--resume", "--total-timesteps", str(checkpoint()["step"] + 1))
        expect(status).to_contain_text("Finished")
        expect(page.locator("#command")).to_contain_text("watch.py run")
        expect(page.locator("h1")).to_have_text(QUESTION)
        look(page, "finished")
    assert process.wait(60) == 0 and verdicts() == learned() == {1: 1, 2: 0, 3: 0.5, 4: 0.5, 5: 1, 6: 0}
    assert not errors and all(url.startswith(address) for url in requests)


@pytest.fixture
def served(toy, monkeypatch):
    """Starts a script on the toy game in a thread, and returns it with a client of its page."""
    monkeypatch.setenv("LABEL_PORT", "0")
    monkeypatch.setattr(label.Studio, "make", lambda _, film: film.sheets.append(b""))
    monkeypatch.setattr(label.time, "sleep", lambda seconds, sleep=time.sleep: sleep(min(seconds, 0.02)))
    with ThreadPoolExecutor() as pool:

        def serve(script, **settings):
            monkeypatch.setattr(script.STOP, "signals", [])
            person = label.Person()
            training = pool.submit(script.train, toy(script, **settings), person)
            return training, label.make_app(until(lambda: getattr(person, "desk", None))).test_client()

        yield serve


def open_pair(client):
    return until(lambda: client.get("/state").json["pairs"])[0]


def test_only_the_page_itself_may_answer_and_only_the_open_question_once(served):
    training, client = served(errl, label_budget=1, total_timesteps=512)
    url = f"/answer/{open_pair(client)['id']}"
    refused = [
        client.post(f"{url}/left"),
        client.post(f"{url}/left", headers={"Origin": "http://localhost:9"}),
        client.post(f"{url}/left", headers={"Origin": "http://example.com", "Host": "example.com"}),
        client.post("/answer/old/left", headers=FROM_THE_PAGE),
        client.post(f"{url}/undo", headers=FROM_THE_PAGE),
    ]
    first = client.post(f"{url}/right", headers={"Origin": "http://localhost:9000", "Host": "localhost:9000"})
    late = [client.post(f"{url}/{action}", headers=FROM_THE_PAGE) for action in ("left", "undo")]
    training.result()
    assert [response.status_code for response in refused + [first] + late] == [403, 403, 400, 409, 409, 200, 409, 409]
    assert verdicts() == learned() == {1: 0} and "frame-ancestors 'none'" in first.headers["Content-Security-Policy"]


def test_pbrl_asks_a_person_in_sittings_and_a_budget_of_draws_names_a_command_that_goes_on(served):
    training, client = served(pbrl, label_budget=25, total_timesteps=8192)
    rounds = []
    for _ in range(25):
        pair = open_pair(client)
        rounds.append(client.get("/state").json["left_in_round"])
        client.post(f"/answer/{pair['id']}/draw", headers=FROM_THE_PAGE)
    with pytest.raises(pbrl.RunError, match="larger --label-budget"):
        training.result()
    ending = client.get("/state").json["ending"]
    assert rounds == [*range(10, 0, -1), *range(10, 0, -1), *range(5, 0, -1)]
    assert ending["kind"] == "failed" and ending["command"].endswith("--resume --run-dir run --label-budget 50")


def test_no_budget_or_a_busy_port_is_refused_before_the_run_starts(monkeypatch):
    with pytest.raises(errl.RunError, match="needs a --label-budget"):
        errl.train(errl.Args(judge="person"))
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(errl.RunError, match="set LABEL_PORT"):
        monkeypatch.setenv("LABEL_PORT", str(busy.getsockname()[1]))
        errl.train(errl.Args(judge="person", label_budget=5))
    assert not os.listdir()


@pytest.mark.slow
def test_the_scripts_start_without_the_tools_packages():
    block = "import sys; sys.modules.update(dict.fromkeys(['flask', 'av', 'scipy', 'submitit', 'tools']))"
    program = f"{block}; import errl_ppo_atari, pbrl_ppo_atari as p; p.main()"
    result = subprocess.run(
        [sys.executable, "-c", program, "--help"], cwd=Path(errl.__file__).parent, capture_output=True
    )
    assert result.returncode == 0 and b"--labels-from" in result.stdout
