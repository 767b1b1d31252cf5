#!/usr/bin/env bash
# Tastes that the score does not pay for; tastes.py measures the result. Flags go on to launch.py.
STEPS=${STEPS:-250_000}
SEEDS=${SEEDS:-41 42 43}
GAMES=${GAMES:-Pong-v5}

cd "$(dirname "$0")/.." || exit
exec python benchmark/launch.py --name tastes --total-timesteps "$STEPS" --seeds $SEEDS --env-ids $GAMES --commands \
    "python errl_ppo_atari.py --no-anneal-lr --judge "{docs/calm.py:judge,docs/high.py:judge} \
    "python errl_ppo_atari.py --no-anneal-lr --judge benchmark/tastes.py:"{short,long} \
    "$@"
