#!/usr/bin/env bash
# The paper's Figure 3: Elo's temperature. The default, 0.01, shares Figure 2's runs. Flags go on to launch.py.
STEPS=${STEPS:-2_000_000}
SEEDS=${SEEDS:-7 8 9}
GAMES=${GAMES:-Pong-v5}

cd "$(dirname "$0")/.." || exit
exec python benchmark/launch.py --name figure3 --total-timesteps "$STEPS" --seeds $SEEDS --env-ids $GAMES --commands \
    "python errl_ppo_atari.py" \
    "python errl_ppo_atari.py --eta "{0.1,0.05,0.005,0.001} \
    "$@"
