#!/usr/bin/env bash
# Redraw the docs' figures from the stored curves, and print their tables.
set -eu
cd "$(dirname "$0")"

draw() {
    python ../report.py curves --only "$2" --out "$1"
    rm "$1.md"
}

draw errl_pong "^Pong-v5 errl, 2M"
draw pbrl_pong "^Pong-v5 pbrl( hide-score)?, 5M"
draw baselines_pong "^Pong-v5 (ppo|rrd) .*, [23]M"
draw figure2 "v5 (pbrl segment-length=0|rrd method=least-squares|ppo reward=terminal .*), 2M"
