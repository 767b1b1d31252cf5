#!/usr/bin/env bash
# ERRL where no fixed sequence of actions wins. Flags go on to launch.py.
STEPS=${STEPS:-2_000_000}
SEEDS=${SEEDS:-41}
GAMES=${GAMES:-Pong-v5}

cd "$(dirname "$0")/.." || exit
exec python benchmark/launch.py --name sticky --total-timesteps "$STEPS" --seeds $SEEDS --env-ids $GAMES --commands \
    "python errl_ppo_atari.py --sticky-actions" \
    "$@"
