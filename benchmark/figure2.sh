#!/usr/bin/env bash
# The paper's Figure 2: ERRL against the methods that get as much feedback. Flags go on to launch.py.
STEPS=${STEPS:-2_000_000}
SEEDS=${SEEDS:-41 42 43}
GAMES=${GAMES:-Pong-v5 SpaceInvaders-v5 BeamRider-v5 Breakout-v5}
PLAIN_PPO="--ent-coef 0.01 --num-steps 128 --num-minibatches 8 --no-layer-norm --input-coef 0"  # suits a late reward

cd "$(dirname "$0")/.." || exit
exec python benchmark/launch.py --name figure2 --total-timesteps "$STEPS" --seeds $SEEDS --env-ids $GAMES --commands \
    "python errl_ppo_atari.py" \
    "python errl_ppo_atari.py --paper" \
    "python pbrl_ppo_atari.py --segment-length 0" \
    "python benchmark/baselines/rrd_ppo_atari.py --method least-squares" \
    "python benchmark/baselines/ppo_atari.py --reward terminal --gamma 0.999 --gae-lambda 0.99 $PLAIN_PPO" \
    "$@"
