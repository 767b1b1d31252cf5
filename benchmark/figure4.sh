#!/usr/bin/env bash
# The paper's Figure 4: Pong's five judges, of which the default is `normal`. Flags go on to launch.py.
STEPS=${STEPS:-2_000_000}
SEEDS=${SEEDS:-41 42 43}
GAMES=${GAMES:-Pong-v5}

cd "$(dirname "$0")/.." || exit
exec python benchmark/launch.py --name figure4 --total-timesteps "$STEPS" --seeds $SEEDS --env-ids $GAMES --commands \
    "python errl_ppo_atari.py"{," --paper"}{," --judge "{reward,ball-control,aggressive,sudden-death}} \
    "$@"
