#!/usr/bin/env bash
# Score against the number of questions, and with one answer in ten flipped. Flags go on to launch.py.
STEPS=${STEPS:-2_000_000}
SEEDS=${SEEDS:-41 42 43}
GAMES=${GAMES:-Pong-v5}

cd "$(dirname "$0")/.." || exit
exec python benchmark/launch.py --name budgets --total-timesteps "$STEPS" --seeds $SEEDS --env-ids $GAMES --commands \
    "python errl_ppo_atari.py --label-budget "{30,100,300} \
    "python pbrl_ppo_atari.py --label-budget "{100,300} \
    "python errl_ppo_atari.py --label-budget 300 --judge mistaken" \
    "$@"
