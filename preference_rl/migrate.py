"""Run folders of formats 1 and 2. Tools convert one in memory; a resume does so on disk, and keeps the old files."""

import json
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch

from preference_rl.games import Game
from preference_rl.journal import Journal
from preference_rl.label_files import Shelf
from preference_rl.replay import DoesNotReplay, Replayer, in_order_of_play

LATEST = 3
RETIRED = {  # settings that format 2 lacks, or that belonged to ERRL's critic of states, with their defaults then
    "restart_step": 0,
    "linear_step": None,
    "smoothness": 4.0,
    "rating_average": 0.9,
    "rating_states": 8,
    "kept_states": 128,
}
RETIRED_IN_ERRL = {
    "sparsity": 6e-4,
    "rating_passes": 4,
    "rating_games": 256,
    "rating_learning_rate": 1e-3,
    "replay_games": 512,
}
WARM_UP = 120  # iterations' worth of rating passes, so that a trained actor never meets an untrained critic


def retired(algorithm: str) -> dict[str, Any]:
    return RETIRED | (RETIRED_IN_ERRL if algorithm == "errl" else {})


def defaults(algorithm: str, obs: str) -> dict[str, Any]:
    """Those of format 1 that differ from today's, so that a report can name an old run by its own flags."""
    old = {"gae_lambda": 0.95, "rating": "state", "round_size": 25, "num_steps": 128, "ent_coef": 0.01}
    if obs == "pixels":
        old |= {"rating_states": 4, "kept_states": 32, "num_minibatches": 16, "reward_passes": 4}
        old["learning_rate"] = 5e-4
    return retired(algorithm) | {"num_minibatches": 8, "reward_passes": 8} | old


def first_start(old: dict) -> dict:
    """Older formats recorded only the last start's settings, and hashed a judge's file without its function's name."""
    hashes = dict(old["hashes"])
    judge = old["args"].get("judge", "score")
    hashes["judge"] = f"{hashes['judge']}:{judge.rpartition(':')[2]}" if hashes.get("judge") else judge
    return {"step": 0, "args": old["args"], "hashes": hashes, "format_version": old["format_version"]}


def config(old: dict) -> dict:
    """The actor keeps its inputs and its PPO. From format 1, ERRL's critic gets today's defaults."""
    args = old["args"]
    if old["format_version"] == 1:
        args = {name: value for name, value in args.items() if name not in retired(old["algorithm"])}
        args |= {"stacked_frames": 2 if args["obs"] == "ram" else 4, "input_coef": 0.0, "layer_norm": False}
        if old["algorithm"] == "errl":
            args["rating"] = "tally" if args["rating"] == "state" else "game"
            args["round_size"] = min(args["round_size"], 120)
    start = first_start(old)
    return old | {"args": args, "hashes": start["hashes"], "starts": [start]}


def network(weights: dict) -> dict:
    return {name: value for name, value in weights.items() if name != "normalise.scale"}  # it follows from `var`


def checkpoint(old: dict) -> dict:
    """In format 2's layout. All but format 1's critic, which `resume` fits anew."""
    if old["format_version"] > 1:
        return old
    learner = old["learner"]
    new = {name: old[name] for name in ("step", "seconds", "sizes", "recent", "optimizer")}
    new |= {"format_version": 2, "agent": network(old["agent"])}
    if "model" in learner:
        new |= {"model": network(learner["model"]), "model_optimizer": learner["optimizer"]}
        if "store" in learner:
            asked, borrowed = learner["labels"]
            counts = {"questions": asked, "asked": asked, "borrowed": borrowed}
            new["kept"] = counts | {"store": learner["store"], "held_out": learner["held_out"]}
        else:
            new["kept"] = {"games": learner["games"]}
    return new


def number_answers(script: Any, run: Any, kept: dict) -> None:
    """Format 2 listed them: those borrowed, then the run's own. PBRL's store may have dropped the oldest, and the
    journal then finds them missing and brings them back."""
    listed = kept.pop("store" if "store" in kept else "answers")
    own = Shelf(script, run.dir, run.args.env_id, run.envs.num_actions).answers
    numbers = [n for n, answer in own.items() if n <= kept.get("asked", 0) and answer.verdict is not None]
    numbers = numbers[max(0, len(numbers) - len(listed)) :]
    others = [f"earlier {i}" for i in range(len(listed) - len(numbers))]
    kept["answers"] = dict(zip([*others, *numbers], listed, strict=True))
    kept["lenders"] = list(run.args.labels_from) if kept.pop("borrowed", False) else []
    kept.pop("decided", None)


def resume(script: Any, run: Any, learner: Any) -> None:
    """The old files are not touched here, so an interrupted migration starts again."""
    old = run.state
    run.judge.envs = run.envs
    for name in "checkpoint.pt", "config.json":
        copy = (run.dir / name).with_stem(f"{Path(name).stem}.format{old['format_version']}")
        if not copy.exists():
            Path(shutil.copy(run.dir / name, run.dir / "migration.tmp")).replace(copy)
    run.state = checkpoint(old) | {"format_version": script.FORMAT_VERSION}
    if run.state.get("kept", {}).keys() & {"store", "answers"}:
        number_answers(script, run, run.state["kept"])
    if "critic" in old.get("learner", {}):
        refit(script, run, learner, old["learner"])
    if run.progress >= 1:  # no start will be recorded
        script.write(run.dir / "config.json", json.dumps(run.config | {"format_version": script.FORMAT_VERSION}))


def refit(script: Any, run: Any, rater: Any, old: dict) -> None:
    """ERRL's old checkpoint has only samples of its games' states, so the games are played again for the new critic."""
    (rater.journal or Journal(script, run, rater)).sync()
    matches = list(rater.kept.answers.values())
    if run.args.label_budget is None:
        games = [stored_game(fields) for fields, _ in old["games"]]
        replayer = Replayer(script, run.args)
        entries = {}
        for number, game in sorted(enumerate(games, 1), key=lambda item: in_order_of_play(item[1])):
            try:
                entries[number] = rater.entry(*replayer.replay(game))
            except DoesNotReplay as error:
                warnings.warn(f"game {number} of the old checkpoint: {error}, so it is left out")
        for number in sorted(entries):
            rater.replay.append(entries[number])
            rater.new_games += 1
            if rater.new_games == script.ROUND_GAMES:
                matches = rater.ask_round(0)
    *_, free_questions, _ = old["counts"]
    rater.kept.questions += free_questions
    if rater.kept.held_out:
        for _ in range(WARM_UP * run.args.rating_passes):
            rater.rating_pass(matches)


def stored_game(fields: dict) -> Game:
    fields = {name: value.numpy() if torch.is_tensor(value) else value for name, value in fields.items()}
    return Game(**fields)
