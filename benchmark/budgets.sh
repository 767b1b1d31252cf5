#!/usr/bin/env bash
# Score against the number of questions, with one answer in ten flipped, and with a second start. Flags go on to launch.py.
STEPS=${STEPS:-5_000_000}
SEEDS=${SEEDS:-7 8 9}
GAMES=${GAMES:-Pong-v5}
AGAIN=$((${STEPS//_/} * 2 / 5))

cd "$(dirname "$0")/.." || exit
exec python benchmark/launch.py --name budgets --total-timesteps "$STEPS" --seeds $SEEDS --env-ids $GAMES --commands \
    "python "{errl,pbrl}"_ppo_atari.py"{," --label-budget "{100,300,1000}} \
    "python errl_ppo_atari.py --label-budget 1000 --judge tools/teachers.py:mistaken" \
    "python errl_ppo_atari.py --label-budget 1000 --restart-step $AGAIN --linear-step $AGAIN" \
    "$@"
