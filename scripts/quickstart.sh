#!/usr/bin/env bash
# Installs megapack and trains the default model on a pipeline of two ranks. Arguments are config overrides.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh
port=$(.venv/bin/python -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} exec .venv/bin/torchrun --nproc-per-node 2 \
  --master-addr 127.0.0.1 --master-port "$port" scripts/pretrain.py parallel.pp=2 "$@"
