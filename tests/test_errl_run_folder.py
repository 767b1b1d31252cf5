"""The run folder: what it holds, and that a run survives signals, faults and a second writer."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from toy import checkpoint, episodes, metrics, prefers, same

import errl_ppo_atari as errl

QUICK = "--run-dir run --env-id Breakout-v5 --num-envs 4 --num-steps 64 --max-episode-steps 64 --num-threads 1".split()


def contents():
    return {path.name: path.read_bytes() for path in Path("run").iterdir()}


def resume(*flags):
    return errl.train(errl.parse_args(["--resume", "--run-dir", "run", *flags]))


def test_the_files_and_their_columns(toy):
    errl.train(toy(total_timesteps=1024))
    assert Path("run/episodes.csv").read_text().startswith("step,seconds,score,length,")
    assert [row["step"] for row in episodes()] == [192 * (1 + i // 16) for i in range(80)]
    assert [line["global_step"] for line in metrics()] == [512, 1024]
    assert metrics()[-1]["charts/episodic_return"] == pytest.approx(sum(row["score"] for row in episodes()) / 80)
    config = json.loads(Path("run/config.json").read_text())
    assert errl.Args(**config["args"]) == toy(total_timesteps=1024, labels_from=[])
    assert config["format_version"] == checkpoint()["format_version"] == 3
    assert (config["device"], config["frame_skip"], config["action_set"]) == ("cpu", 4, "minimal")
    assert Path("run/script.py").read_bytes() == Path(errl.__file__).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("stop, code", [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_stopped_run_carries_on_with_no_row_repeated(stop, code):
    shutil.copy(errl.__file__, "alone.py")
    program = "import alone; alone.CHECKPOINT_SECONDS = 0.7; alone.main()"
    with subprocess.Popen([sys.executable, "-c", program, *QUICK], stderr=subprocess.DEVNULL) as process:
        try:
            while not Path("run/checkpoint.pt").exists() or checkpoint()["step"] < 1024:
                assert process.poll() is None
                time.sleep(0.1)
            with pytest.raises(errl.RunError, match="another process"):
                resume()
            time.sleep(0.4)
        finally:
            process.send_signal(stop)
    assert process.returncode == code
    step = checkpoint()["step"]
    assert stop == signal.SIGKILL or step == metrics()[-1]["global_step"]
    resume("--total-timesteps", str(step + 1024))
    assert [line["global_step"] for line in metrics()] == list(range(256, step + 1025, 256))
    assert [row["step"] for row in episodes()] == sorted(4 * list(range(256, step + 1025, 256)))


def test_what_a_crash_left_after_the_checkpoint_is_dropped(toy):
    errl.train(toy())
    whole = contents()
    for name in "episodes.csv", "metrics.jsonl", "checkpoint.tmp":
        with open(f"run/{name}", "a") as file:
            file.write("4200,1.0,3,12,0\n42")
    resume()
    assert contents().keys() == whole.keys()
    assert all(contents()[name] == whole[name] for name in ("episodes.csv", "metrics.jsonl"))


def test_a_run_killed_before_its_first_checkpoint_resumes(toy):
    run = errl.Run(toy())
    run.record_start()
    run.lock.lock.release()
    resume()
    assert metrics()[-1]["global_step"] == 4096


@pytest.mark.parametrize(
    "flags, cause", [([], "is not empty"), (["--resume", "--eta", "0.1"], "cannot change --eta, which was 0.01")]
)
def test_a_run_is_never_overwritten(toy, flags, cause):
    errl.train(toy())
    before = contents()
    with pytest.raises(errl.RunError, match=cause):
        errl.train(errl.parse_args(["--run-dir", "run", *flags]))
    assert contents() == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-999], lambda data: data[:60_000] + bytes(64) + data[60_064:], None],
    ids=["empty", "cut short", "bytes changed", "missing"],
)
def test_a_damaged_checkpoint_is_named_and_nothing_is_touched(toy, damage):
    errl.train(toy())
    path = Path("run/checkpoint.pt")
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    before = contents()
    with pytest.raises(errl.RunError, match="checkpoint.pt is damaged or missing"):
        resume()
    assert contents() == before


def test_a_full_disk_keeps_the_last_checkpoint_and_names_the_file(toy):
    errl.train(toy())
    saved, limits = Path("run/checkpoint.pt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(saved) // 2, limits[1]))
    try:
        with pytest.raises(errl.RunError, match="cannot write run/checkpoint.pt"):
            resume("--total-timesteps", "5120")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Path("run/checkpoint.pt").read_bytes() == saved
    resume()
    assert not Path("run/checkpoint.tmp").exists()
    assert [line["global_step"] for line in metrics()] == list(range(512, 5121, 512))


@pytest.mark.slow
def test_without_a_budget_the_checkpoint_stops_growing_and_a_round_asks_48_questions(toy):
    errl.train(toy(total_timesteps=6144))
    size, first = os.path.getsize("run/checkpoint.pt"), checkpoint()["kept"]["free"][:192]
    resume("--total-timesteps", "16384")
    kept = checkpoint()["kept"]["free"]
    assert os.path.getsize("run/checkpoint.pt") < 1.02 * size and len(kept) == 3 * 128
    assert [match[2] for match in kept[:192]] == [match[2] for match in first]
    assert [line["elo/questions"] for line in metrics()] == list(range(48, 33 * 48, 48))


@pytest.mark.parametrize("fault, cause", [("1 / 0", "ZeroDivisionError"), ("'a'", "returned 'a'")])
def test_a_failing_judge_stops_the_run_saved_and_a_mended_one_gets_a_warning(toy, fault, cause):
    Path("judge.py").write_text(f"def judge(a, b): return {fault} if a.resets > 10 else a.score > b.score")
    with pytest.raises(errl.RunError, match=cause):
        errl.train(toy(judge="judge.py:judge"))
    assert checkpoint()["step"] == 2048 and len(episodes()) == 16 * 10
    Path("judge.py").write_text("def judge(a, b): return a.score > b.score")
    with pytest.warns(match="the judge has changed"):
        resume()
    assert checkpoint()["step"] == 4096


def test_without_a_budget_a_new_judge_is_not_outvoted_by_the_old_ones_verdicts(toy):
    errl.train(toy(total_timesteps=2048, anneal_lr=False))
    with pytest.warns(match="the judge has changed"):
        resume("--judge", prefers("lambda g: -g.score"), "--total-timesteps", "2560")
    assert len(checkpoint()["kept"]["free"]) == 48
    resume("--total-timesteps", "6144")
    learned = Path("run/learned.txt").read_text()
    assert "RAM byte 1 rises by 1: -" in learned and "RAM byte 2 rises by 1: +" in learned  # hits and misses


def test_a_resume_warns_of_a_changed_script(toy, monkeypatch):
    errl.train(toy())
    Path("fork.py").write_text(Path(errl.__file__).read_text() + "# changed")
    monkeypatch.setattr(errl, "__file__", "fork.py")
    with pytest.warns(match="the script has changed"):
        resume("--total-timesteps", "4608")


def test_the_end_of_a_run_gives_its_score_questions_folder_and_next_command(toy, capsys):
    errl.train(toy(run_dir="my run"))
    said, bar = capsys.readouterr()
    score = sum(row["score"] for row in episodes("my run")[-100:]) / 100
    assert f"score after 4,096 steps: {score:.1f}," in said and "questions asked: 384" in said
    assert "folder: my run" in said and said.endswith("watch.py 'my run'\n") and "accuracy=" in bar


def test_a_resume_that_trains_nothing_changes_neither_the_record_nor_the_verdicts(toy):
    errl.train(toy())
    config, before = Path("run/config.json").read_bytes(), checkpoint()
    resume("--judge", "ball-control", "--total-timesteps", "1024")
    assert Path("run/config.json").read_bytes() == config and same(checkpoint(), before)


def test_from_python_too_a_resume_keeps_the_settings(toy):
    errl.train(toy())
    with pytest.raises(errl.RunError, match="cannot change --gamma, which was 0.99"):
        errl.train(toy(resume=True, gamma=0.5))


def test_a_run_resumes_with_its_judge_and_its_lender_after_their_folder_has_moved(toy):
    Path("here/judges").mkdir(parents=True)
    Path("here/judges/j.py").write_text("judge = lambda a, b: 1")
    errl.train(toy(run_dir="here/runs/old", judge="here/judges/j.py:judge", label_budget=9, total_timesteps=1024))
    errl.train(toy(run_dir="here/runs/new", labels_from=["here/runs/old"], label_budget=0, total_timesteps=512))
    Path("here").rename("there")
    Path("there/runs/judges").mkdir()
    Path("there/runs/judges/j.py").write_text("judge = 'another file of that name'")
    for run, flags, answers in [
        ("old", "--label-budget 12", 12),
        ("new", "--total-timesteps 1024", 9),
        ("new", "--labels-from there/runs/old", 12),
    ]:
        errl.train(errl.parse_args(f"--resume --run-dir there/runs/{run} --total-timesteps 4096 {flags}".split()))
        assert len(checkpoint(f"there/runs/{run}")["kept"]["answers"]) == answers
