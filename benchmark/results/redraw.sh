#!/usr/bin/env bash
# Redraw the docs' figures from the stored curves, and print their tables.
set -eu
cd "$(dirname "$0")"

draw() {
    python ../report.py curves --only "$2" --out "$1"
    rm "$1.md"
}

draw errl_pong "^Pong-v5 errl, 5M"
draw errl_pong_pixels "^Pong-v5 errl obs=pixels"
draw errl_games "^(Breakout|BeamRider|SpaceInvaders)-v5 errl, 2M"
draw pbrl_pong "^Pong-v5 pbrl"
draw baselines_pong "^Pong-v5 (errl, 5M|(ppo|rrd) .*, [23]M)"
