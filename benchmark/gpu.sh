#!/usr/bin/env bash
# The CUDA tests, and then speeds on the GPU. Each part is cut off, so that the whole ends within ten minutes.
set -eu
cd "$(dirname "$0")/.."

python -c "import sys, torch; print(torch.cuda.get_device_name()) if torch.cuda.is_available() else sys.exit('error: torch finds no GPU')"
status=0
timeout 280 python -m pytest -q -k "cuda or gpu" || status=1
timeout 280 python benchmark/speed.py --subjects emulator errl "errl --overlap --compile" pbrl --flags="--device cuda" --repeats 3 || status=1
exit $status
