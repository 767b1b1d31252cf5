#!/usr/bin/env bash
# ERRL beside PPO on the true reward, on games that nobody tuned on. Flags go on to launch.py.
STEPS=${STEPS:-2_000_000}
SEEDS=${SEEDS:-41 42}
GAMES=${GAMES:-BattleZone-v5 DoubleDunk-v5 NameThisGame-v5 Phoenix-v5 Qbert-v5}

cd "$(dirname "$0")/.." || exit
exec python benchmark/launch.py --name atari5 --total-timesteps "$STEPS" --seeds $SEEDS --env-ids $GAMES --commands \
    "python errl_ppo_atari.py" \
    "python benchmark/baselines/ppo_atari.py --reward dense" \
    "$@"
