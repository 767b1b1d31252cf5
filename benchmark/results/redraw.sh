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
draw pbrl_pong "^Pong-v5 pbrl( hide-score)?, 5M"
draw baselines_pong "^Pong-v5 (errl, 2M|(ppo|rrd) .*, [23]M)"
draw figure2 "v5 (errl|pbrl segment-length=0|rrd method=least-squares|ppo reward=terminal .*), 2M"
draw figure3 "^Pong-v5 errl( eta=.*)?, 2M"
draw figure4 "^Pong-v5 errl( judge=[a-z-]*)?, 3M"
draw hidden_score "^Pong-v5 errl( hide-score.*)?, 2M"
python ../budget_figure.py curves --only "^(errl|pbrl)( judge=teach.*)?( label-budget=\d+)?( linear-step.*)?, 5M(?! .version earlier)" --out budgets.png
