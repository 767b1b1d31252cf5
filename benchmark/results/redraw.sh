#!/usr/bin/env bash
# Redraw the docs' figures from the stored curves, and print their tables.
set -eu
cd "$(dirname "$0")"

draw() {
    python ../report.py curves --only "$2" --out "$1"
    rm "$1.md"
}

draw pong "^Pong-v5 errl( hide-score)?, 2M"
draw games "^(Breakout|SpaceInvaders)-v5 errl, 2M"
