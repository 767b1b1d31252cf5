#!/usr/bin/env bash
# The paper's Figure 4: Pong's five judges, of which the default is `normal`. Flags go on to launch.py.
STEPS=${STEPS:-3_000_000}  # several differ only once the agent wins
SEEDS=${SEEDS:-7 8 9}

cd "$(dirname "$0")/.." || exit
exec python benchmark/launch.py --name figure4 --total-timesteps "$STEPS" --seeds $SEEDS --env-ids Pong-v5 --commands \
    "python errl_ppo_atari.py" \
    "python errl_ppo_atari.py --judge "{reward,ball-control,aggressive,sudden-death} \
    "$@"
