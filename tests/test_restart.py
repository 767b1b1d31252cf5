"""--restart-step and --linear-step: PPO, or G, starts afresh once, and the answers are kept."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from toy import checkpoint, episodes, lines, metrics, prefers, recent, same_weights

import errl_ppo_atari as errl

ITERATION = 512  # steps, in the toy's settings
UPDATES = 6  # PPO's gradient steps in each


def score_in(iteration):
    return np.mean([row["score"] for row in episodes() if (row["step"] - 1) // ITERATION == iteration])


def adam_steps(saved):
    return {int(state["step"]) for state in saved["state"].values()}


@pytest.mark.parametrize("overlap", [False, True])
def test_play_falls_to_chance_and_is_learned_again_from_the_stored_answers(toy, overlap):
    errl.train(toy(label_budget=300, restart_step=40 * ITERATION, total_timesteps=80 * ITERATION, overlap=overlap))
    assert score_in(39) > 9 and abs(score_in(42)) < 4 and recent("score") > 6  # of 12; random play scores 0
    assert len(lines("labels")) == 300 and metrics()[40]["elo/questions"] >= metrics()[39]["elo/questions"] > 200


def test_the_learning_rate_begins_its_line_again(toy):
    errl.train(toy(restart_step=4 * ITERATION, total_timesteps=8 * ITERATION, learning_rate=0.008))
    assert [1000 * line["charts/learning_rate"] for line in metrics()] == pytest.approx([8, 7, 6, 5, 8, 6, 4, 2])


@pytest.mark.parametrize("obs", ["ram", "pixels"])
def test_every_weight_is_drawn_again_and_the_input_statistics_stay(obs):
    agent = errl.Agent(obs, 3)
    for values in agent.state_dict().values():
        values.fill_(7)
    errl.follow_schedule(errl.Args(obs=obs, restart_step=10), agent, torch.optim.Adam(agent.parameters()), 10, 3)
    assert all(weight.abs().max() < 2 for weight in agent.parameters())
    assert all((buffer == 7).all() for buffer in agent.buffers())


@pytest.mark.parametrize("restart_step", [3 * ITERATION + 1, 4 * ITERATION])
@pytest.mark.parametrize("stop_after", [3, 4, 5])
def test_it_happens_once_wherever_a_run_is_resumed_and_extended(toy, restart_step, stop_after):
    errl.train(toy(restart_step=restart_step), stopping=lambda: len(metrics()) >= stop_after)
    errl.train(errl.parse_args(f"--resume --run-dir run --total-timesteps {10 * ITERATION}".split()))
    assert adam_steps(checkpoint()["optimizer"]) == {(10 - 4) * UPDATES}
    assert adam_steps(checkpoint()["learner"]["optimizer"]) == {10 * errl.Args.rating_passes}


def test_until_then_the_run_is_the_same_as_one_without(toy):
    for run_dir, restart_step in ("a", 0), ("b", 4 * ITERATION):
        errl.train(toy(run_dir=run_dir, restart_step=restart_step), lambda run=run_dir: len(metrics(run)) >= 4)
    assert same_weights(checkpoint("a")["agent"], checkpoint("b")["agent"])


def test_a_run_whose_files_lack_both_flags_resumes_with_neither(toy):
    errl.train(toy())
    config = json.loads(Path("run/config.json").read_bytes())
    del config["args"]["restart_step"], config["args"]["linear_step"], (saved := checkpoint())["learner"]["linear"]
    torch.save(saved, "run/checkpoint.pt")
    Path("run/config.json").write_text(json.dumps(config))
    errl.train(errl.parse_args(f"--resume --run-dir run --total-timesteps {10 * ITERATION}".split()))
    assert adam_steps(checkpoint()["optimizer"]) == {10 * UPDATES}


@pytest.mark.parametrize("step, cause", [(-1, "must be from 0"), (5_000_000, "must be below --total-timesteps")])
@pytest.mark.parametrize("flag", ["--restart-step", "--linear-step"])
def test_a_step_outside_the_run_is_refused_before_anything_is_written(flag, step, cause):
    with pytest.raises(errl.RunError, match=f"{flag} {cause}"):
        errl.train(errl.parse_args([f"{flag}={step}"]))
    assert not list(Path().iterdir())


def bend(critic):
    """How far G is from affine, along a line through states near the mean."""
    states = np.zeros(3, [("frame", "u1", 128), ("time", "i4")])
    states["frame"][:, 1], states["frame"][:, 2], states["time"] = [1, 3, 5], [2, 1, 0], [3, 4, 5]
    low, middle, high = critic(states).tolist()
    return abs(low + high - 2 * middle) / abs(high - low)


def stored_critic(linear):
    critic = errl.EloCritic("ram", linear)
    critic.load_state_dict(checkpoint()["learner"]["average"])
    return critic


@pytest.mark.parametrize("sign", [1, -1])
def test_a_linear_g_teaches_a_new_actor_from_the_stored_answers_alone(toy, sign):
    judge, step = prefers(f"lambda g: {sign} * g.score"), 20 * ITERATION
    settings = toy(judge=judge, label_budget=300, restart_step=step, linear_step=step, total_timesteps=3 * step)
    errl.train(settings, stopping=lambda: len(metrics()) >= 20)
    assert bend(stored_critic(linear=False)) > 1e-3
    errl.train(errl.parse_args("--resume --run-dir run --label-budget 0".split()))
    assert bend(stored_critic(linear=True)) < 1e-4
    assert metrics()[-1]["elo/questions"] == metrics()[19]["elo/questions"]
    assert abs(score_in(20)) < 2 and sign * recent("score") > 6


@pytest.mark.parametrize("stop_after", [3, 4, 5])
def test_g_is_replaced_once_wherever_a_run_is_resumed(toy, stop_after):
    errl.train(toy(linear_step=4 * ITERATION), stopping=lambda: len(metrics()) >= stop_after)
    errl.train(errl.parse_args("--resume --run-dir run".split()))
    assert adam_steps(checkpoint()["learner"]["optimizer"]) == {(8 - 4) * errl.Args.rating_passes}
    assert adam_steps(checkpoint()["optimizer"]) == {8 * UPDATES}
