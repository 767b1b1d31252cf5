#!/usr/bin/env bash
# Redraw the figures of docs/results.md from the stored curves, and print their tables.
set -eu
cd "$(dirname "$0")/results"

draw() {
    python ../report.py curves --only "$2" --out "$1"
    rm "$1.md"
}

draw errl_pong "^Pong-v5 errl, 5M"
