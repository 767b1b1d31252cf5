#!/usr/bin/env bash
# Score against the number of questions, and with one answer in ten flipped. Flags go on to launch.py.
STEPS=${STEPS:-2_000_000}
SEEDS=${SEEDS:-7 8 9}
GAMES=${GAMES:-Pong-v5}

cd "$(dirname "$0")/.." || exit
exec python benchmark/launch.py --name budgets --total-timesteps "$STEPS" --seeds $SEEDS --env-ids $GAMES --commands \
    "python "{errl,pbrl}"_ppo_atari.py"{," --label-budget "{100,300,1000}} \
    "python errl_ppo_atari.py --label-budget 300 --judge tools/teachers.py:mistaken" \
    "$@"
