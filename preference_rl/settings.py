"""Checks on a script's flags and settings. They run before anything is written."""

import difflib
import os
import re
import sys
from pathlib import Path
from typing import Any

import envpool

from preference_rl.judges import FUNCTION, SHIPPED, file_hash
from preference_rl.label_files import earlier_answers
from preference_rl.paths import relocated
from preference_rl.rules import SCORE_AT
from preference_rl.waiting import interruptible

LIMITS = {  # of the settings that all scripts share; each has its own in Args.limits
    "learning_rate clip_coef max_grad_norm": (1e-6, 1000),
    "ent_coef vf_coef input_coef num_threads": (0, 1000),
    "gamma gae_lambda": (0, 1),
    "seed": (0, 2**63),
    "total_timesteps": (1, 1_000_000_000_000),
    "max_episode_steps": (1, 1_000_000),
    "num_envs num_steps num_minibatches update_epochs": (1, 10_000),
    "stacked_frames": (2, 16),
}
REMOVED = r"--(restart.step|linear.step|smoothness|rating.average|rating.states|kept.states|rating[ =]state)\b"
MAY_CHANGE = """total_timesteps judge label_budget labels_from round_size store_megabytes exp_name device num_threads
    overlap compile run_dir resume track wandb_project_name wandb_entity""".split()


def flags(script: Any, argv: list[str], settings: type) -> list[str]:
    """Refuses those that are gone, and respells a W&B sweep's --hide_score=True as the parser wants it."""
    for flag in re.findall(REMOVED, " ".join(argv)):
        if not hasattr(settings, flag.replace("-", "_")):  # a fork may bring one back
            raise script.RunError(f"--{flag} is no longer needed: leave it out. CHANGELOG.md says what took its place")
    words = []
    for word in argv:
        name, _, value = word.removeprefix("--").partition("=")
        is_switch = isinstance(getattr(settings, name.replace("-", "_"), None), bool)
        spelt = {"true": f"--{name}", "false": f"--no-{name}"}.get(value.lower(), word)
        words.append(spelt if word.startswith("--") and is_switch else word)
    return words


def check(script: Any, args: Any) -> None:
    """Paths in `args` become absolute, so that a resume finds them from any folder."""
    for names, (low, high) in (LIMITS | args.limits).items():
        for name in names.split():
            value = getattr(args, name)
            if value is not None and not low <= value <= high:
                raise script.RunError(f"--{name.replace('_', '-')} must be from {low} to {high}, not {value}")
    check_game(script, args)
    check_memory(script, args)
    config = script.read_config(args) if args.resume else {"args": {}}
    for name, value in config["args"].items():
        if name not in MAY_CHANGE and as_stored(getattr(args, name, value)) != value:
            raise script.RunError(f"a resume cannot change --{name.replace('_', '-')}, which was {value}")
    if args.track:
        check_login(script)
    if "judge" in args.__dataclass_fields__:
        check_judge(script, args, config)
        check_answers(script, args, config["args"].get("labels_from", []))


def as_stored(value: Any) -> Any:
    return list(map(as_stored, value)) if isinstance(value, tuple | list) else value


def check_game(script: Any, args: Any) -> None:
    specs = envpool.registration.registry.specs
    games = {name.lower(): name for name, spec in specs.items() if "envpool.atari" in spec}
    if args.env_id not in games.values():
        title = args.env_id.lower().replace("noframeskip", "").split("-v")[0]
        nearest = [] if args.env_id in specs else difflib.get_close_matches(f"{title}-v5", games, cutoff=0.7)
        advice = f"the nearest is {games[nearest[0]]}" if nearest else "only Atari is supported, as in Pong-v5"
        raise script.RunError(f"--env-id {args.env_id} is not one of EnvPool's Atari games; {advice}")
    if args.hide_score and args.env_id not in SCORE_AT:
        raise script.RunError(f"--hide-score knows where the score is only in {', '.join(SCORE_AT)}")


def memory_needed(args: Any) -> dict[str, float]:
    """In bytes, beyond the libraries, by the flags that decide it. A game is taken to last 5,000 steps at most."""
    pixels = args.obs == "pixels"
    frame = 84 * 84 if pixels else 128
    stack = frame * args.stacked_frames
    batch = args.num_envs * args.num_steps
    game = min(args.max_episode_steps, 5000)
    activations = 12 * stack + (62_500 * args.stacked_frames if pixels else 8000)  # for each step of a gradient
    needs = {
        "--num-envs x --num-steps": batch * (5 + 2 * args.overlap) * stack + batch / args.num_minibatches * activations,
        "--num-envs x --max-episode-steps": args.num_envs * (1e6 + 140 * args.max_episode_steps + 300 * game),
    }
    if getattr(args, "rating", "") == "game":
        needs["--rating-games"] = args.rating_games * game * 1500 * args.stacked_frames
    if hasattr(args, "kept_steps"):  # a reward model
        clip = getattr(args, "segment_length", 0)
        segment = clip or min(args.kept_steps, game)
        per_step = 24 * frame + getattr(args, "ensemble_size", 1) * (120_000 if pixels else 3000)
        if hasattr(args, "reward_batch"):
            needs["--reward-batch x --ensemble-size"] = (args.reward_batch + 2 * segment) * per_step
        else:
            needs["--reward-games x --kept-steps"] = getattr(args, "reward_games", 1) * segment * per_step
        if clip:
            needs["--num-envs x --num-steps / --segment-length"] = 25 * (batch / clip) ** 2  # the pairs of clips
        else:
            needs["--num-envs x --kept-steps"] = (
                2 * frame * args.num_envs * min(args.kept_steps, args.max_episode_steps)
            )
    return needs


def memory_at_hand() -> float:
    if sys.platform == "win32":
        return float("inf")
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    if sys.platform == "linux":
        import resource

        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        for kind, used in (resource.RLIMIT_AS, mapped), (resource.RLIMIT_DATA, 0):
            cap, _ = resource.getrlimit(kind)
            limits += [cap - used] if cap != resource.RLIM_INFINITY else []
        group = Path("/sys/fs/cgroup", Path("/proc/self/cgroup").read_text().strip().rpartition(":/")[2])
        caps = [folder / "memory.max" for folder in (group, *group.parents)]  # a container's or a Slurm job's
        limits += [int(cap.read_text()) for cap in caps if cap.exists() and cap.read_text().strip() != "max"]
    return min(limits)


def check_memory(script: Any, args: Any) -> None:
    needs = memory_needed(args)
    need, have = sum(needs.values()), memory_at_hand()
    if need > have:
        sizes = f"about {need / 2**30:,.1f} GiB of memory, and this process may have {max(0, have) / 2**30:,.1f}"
        raise script.RunError(f"these settings need {sizes}: lower {max(needs, key=needs.__getitem__)}")


def check_login(script: Any) -> None:
    with script.as_run_error("--track needs `wandb login` or WANDB_MODE=offline"), interruptible(script):
        import wandb  # slow to import

        if wandb.setup().settings.mode == "online":
            wandb.login(verify=False)


def check_judge(script: Any, args: Any, config: dict) -> None:
    file, _, function = args.judge.rpartition(":")
    if file:
        path = Path(file).expanduser().resolve()
        if args.judge == config["args"].get("judge"):
            same = config["hashes"]["judge"]
            path = relocated(path, Path(args.run_dir), lambda x: x.is_file() and file_hash(x, function) == same)
        args.judge = f"{path}:{function}"
    elif not args.judge.startswith(FUNCTION):
        args.judge = args.judge.replace("_", "-")
        if args.judge not in script.RANKS | SHIPPED:
            names = ", ".join(script.RANKS | SHIPPED)
            raise script.RunError(f"unknown judge {args.judge!r}: give file.py:function or one of {names}")


def check_answers(script: Any, args: Any, stored: list[str]) -> None:
    given = [args.labels_from] if isinstance(args.labels_from, str | Path) else args.labels_from
    lenders = dict.fromkeys(str(Path(run).expanduser().resolve()) for run in given)
    new = [run for run in lenders if run not in stored]
    old = [str(relocated(Path(run), Path(args.run_dir), Path.is_dir)) for run in stored]
    if (Path(args.run_dir) / "borrowed").exists():  # they are copied, and need not be found
        old = stored
    args.labels_from = list(dict.fromkeys(old + new))
    num_actions = script.make_pool(args, [0]).action_space.n if new else 0
    verdicts = {answer.verdict for answer in earlier_answers(script, new, args.env_id, num_actions)}
    if args.label_budget == 0 and verdicts <= {0.5} and not args.resume:
        raise script.RunError(
            "--label-budget 0 leaves no answers to learn from, unless --labels-from has one that is no draw"
        )
