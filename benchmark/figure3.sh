#!/usr/bin/env bash
# The paper's Figure 3: Elo's temperature, with its critic and with ours. Flags go on to launch.py.
STEPS=${STEPS:-1_000_000}
SEEDS=${SEEDS:-41 42 43}
GAMES=${GAMES:-Pong-v5}

cd "$(dirname "$0")/.." || exit
exec python benchmark/launch.py --name figure3 --total-timesteps "$STEPS" --seeds $SEEDS --env-ids $GAMES --commands \
    "python errl_ppo_atari.py"{," --paper"}{," --eta "{0.1,0.05,0.005,0.001}} \
    "$@"
