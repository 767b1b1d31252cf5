"""The benchmark's bookkeeping. No test depends on how fast anything is."""

import subprocess
import sys

import pytest

from benchmark import speed


def test_a_row_from_known_turns():
    def turn(seconds):
        tenth = seconds * 10**8
        return dict(
            steps=1200, total=10 * tenth, emulating=5 * tenth, playing=6 * tenth, updating=3 * tenth, peak=2**29
        )

    row = speed.row([turn(2), turn(3), turn(6)], [turn(1), turn(1), turn(2)])
    assert row == ["400 (200 to 600)", "33%", "50%", "10%", "0%", "30%", "0.5 GiB"]


def test_a_stage_that_calls_itself_is_counted_once(monkeypatch):
    monkeypatch.setattr(speed.time, "perf_counter_ns", iter([0, 2, 5, 10]).__next__)
    turns = speed.Turns(None, 1)
    turns.timed("rating", turns.timed("rating", lambda: None))()
    assert turns.spent == {"rating": 10}


@pytest.mark.slow
def test_every_stage_of_a_real_run_is_timed_after_its_warm_up():
    flags = "--flags=--env-id Breakout-v5 --num-envs 16 --num-steps 32 --max-episode-steps 60 --num-threads 1"
    words = [sys.executable, speed.__file__, flags, "--obs", "ram", "--repeats", "2", "--iterations", "2"]
    words += ["--subjects", "emulator", "errl", "pbrl", "rrd"]
    table = subprocess.check_output(words, text=True, timeout=300).splitlines()[2:]
    emulator, *scripts = ([int(cell.rstrip("%")) for cell in line.split(" | ")[3:8]] for line in table)
    assert emulator[0] == 100 and emulator[2:] == [0, 0, 0]
    assert len(scripts) == 3 and all(sum(script[1:]) <= 102 for script in scripts)
    assert all(min(script[1:]) > 0 for script in scripts[:2])  # ERRL and PBRL
