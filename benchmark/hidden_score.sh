#!/usr/bin/env bash
# ERRL with and without the score in view. The runs with it are Figure 2's. Flags go on to launch.py.
STEPS=${STEPS:-2_000_000}
SEEDS=${SEEDS:-41 42 43}
GAMES=${GAMES:-Pong-v5 Breakout-v5}

cd "$(dirname "$0")/.." || exit
exec python benchmark/launch.py --name hidden-score --total-timesteps "$STEPS" --seeds $SEEDS --env-ids $GAMES --commands \
    "python errl_ppo_atari.py" \
    "python errl_ppo_atari.py --hide-score" \
    "$@"
