#!/usr/bin/env bash
# The ceilings for Figure 2: methods that get richer feedback. Flags go on to launch.py.
STEPS=${STEPS:-2_000_000}
SEEDS=${SEEDS:-41 42 43}
GAMES=${GAMES:-Pong-v5 SpaceInvaders-v5 BeamRider-v5 Breakout-v5}

cd "$(dirname "$0")/.." || exit
exec python benchmark/launch.py --name ceilings --total-timesteps "$STEPS" --seeds $SEEDS --env-ids $GAMES --commands \
    "python pbrl_ppo_atari.py" \
    "python benchmark/baselines/ppo_atari.py --reward dense" \
    "$@"
