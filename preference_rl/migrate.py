"""Run folders of format 1. Tools convert one in memory; a resume converts it on disk, and keeps the old files."""

import shutil
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from preference_rl.journal import Journal
from preference_rl.label_files import StoredGame
from preference_rl.replay import Replayer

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
WARM_UP = 60  # iterations' worth of rating passes, so that a trained actor never meets an untrained critic


def retired(algorithm: str) -> dict[str, Any]:
    return RETIRED | (RETIRED_IN_ERRL if algorithm == "errl" else {})


def defaults(algorithm: str, obs: str) -> dict[str, Any]:
    """Those of format 1 that differ from today's, so that a report can name an old run by its own flags."""
    pixels = {"rating_states": 4, "kept_states": 32} if obs == "pixels" else {}
    return retired(algorithm) | pixels | {"gae_lambda": 0.95, "rating": "state", "round_size": 25}


def config(old: dict) -> dict:
    """The actor keeps its inputs and its PPO. ERRL's critic gets today's defaults."""
    args = {name: value for name, value in old["args"].items() if name not in retired(old["algorithm"])}
    args |= {"stacked_frames": 2 if args["obs"] == "ram" else 4, "input_coef": 0.0, "layer_norm": False}
    if old["algorithm"] == "errl":
        args["rating"] = "tally" if args["rating"] == "state" else "game"
        args["round_size"] = min(args["round_size"], 120)
    return old | {"format_version": 2, "args": args}


def network(weights: dict) -> dict:
    return {name: value for name, value in weights.items() if name != "normalise.scale"}  # it follows from `var`


def checkpoint(old: dict) -> dict:
    """All but ERRL's critic, which `resume` fits anew."""
    learner = old["learner"]
    new = {name: old[name] for name in ("step", "seconds", "sizes", "recent", "optimizer")}
    new |= {"format_version": 2, "agent": network(old["agent"])}
    if "model" in learner:
        new |= {"model": network(learner["model"]), "model_optimizer": learner["optimizer"]}
        if "store" in learner:
            asked, borrowed = learner["labels"]
            counts = {"questions": asked, "asked": asked, "borrowed": borrowed, "decided": learner["counts"][1]}
            new["kept"] = counts | {"store": learner["store"], "held_out": learner["held_out"]}
        else:
            new["kept"] = {"games": learner["games"]}
    return new


def resume(script_globals: dict, run: Any, learner: Any) -> None:
    """Nothing but the copies is written here, so an interrupted migration starts again."""
    for name in "checkpoint.pt", "config.json":
        copy = (run.dir / name).with_stem(f"{Path(name).stem}.format1")
        if not copy.exists():
            Path(shutil.copy(run.dir / name, run.dir / "format1.tmp")).replace(copy)
    old = run.state["learner"]
    run.state = checkpoint(run.state)
    if "critic" in old:
        refit(script_globals, learner, old)


def refit(script_globals: dict, rater: Any, old: dict) -> None:
    """ERRL's old checkpoint has only samples of its games' states, so the games are played again for the new critic."""
    args = rater.args
    journal = rater.journal or Journal(script_globals, args, rater.judge, rater.kept, rater.entry)
    lenders = [run for run in args.labels_from if Path(run, "labels.jsonl").exists()]
    for run in set(args.labels_from) - set(lenders):
        warnings.warn(f"{run} is gone, and the new critic cannot learn from its answers without its games")
    rater.keep(rater.kept.answers, journal.recall(lenders, skip_faulty=True))
    matches = rater.kept.answers
    if args.label_budget is None:
        script = SimpleNamespace(**script_globals)
        games = [stored_game(script, number, fields) for number, (fields, _) in enumerate(old["games"], 1)]
        entries = Replayer(script, args).entries(games, rater.entry, skip_faulty=True)
        for place in filter(entries.__contains__, (game.place for game in games)):
            rater.replay.append(entries[place])
            rater.new_games += 1
            if rater.new_games == script.ROUND_GAMES:
                matches = rater.ask_round(0)
    *_, free_questions, _ = old["counts"]
    rater.kept.questions += free_questions
    if rater.kept.held_out:
        for _ in range(WARM_UP * args.rating_passes):
            rater.rating_pass(matches)


def stored_game(script: Any, number: int, fields: dict) -> StoredGame:
    fields = {name: value.numpy() if torch.is_tensor(value) else value for name, value in fields.items()}
    return StoredGame(f"game {number} of the old checkpoint", script.Game(**fields))
