#!/usr/bin/env bash
# What each part of our critic is worth: the penalty, the same moment and the tally. Flags go on to launch.py.
STEPS=${STEPS:-1_000_000}
SEEDS=${SEEDS:-41 42 43}

set -eu
cd "$(dirname "$0")/.."
mkdir -p runs
# A fork that differs in one line: every match is rated at its end.
sed 's/times = self.rng.power(.*/times = np.array(lengths)/' errl_ppo_atari.py > runs/whole_games.py
grep -q 'times = np.array(lengths)' runs/whole_games.py || { echo "error: parts.sh no longer fits the script" >&2; exit 2; }
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}  # where the fork finds preference_rl

sweep() {
    python benchmark/launch.py --name parts --total-timesteps "$STEPS" --seeds $SEEDS --env-ids "$1" --commands \
        "python "{errl_ppo_atari.py,runs/whole_games.py}{," --sparsity 0"}"$2" \
        "python errl_ppo_atari.py --rating game$2" \
        "${@:3}"
}

sweep Pong-v5 " --hide-score" "$@"
sweep SpaceInvaders-v5 "" "$@"

# The deep critic at twice the length, to set beside figure2.sh's Breakout and budgets.sh's 100 verdicts.
deep() {
    python benchmark/launch.py --name parts --total-timesteps $((2 * ${STEPS//_/})) --seeds $SEEDS --env-ids "$1" \
        --commands "python errl_ppo_atari.py --rating game$2" "${@:3}"
}

deep Breakout-v5 "" "$@"
deep Pong-v5 " --label-budget 100" "$@"
