#!/bin/sh
# Gives a cloud machine the same Python as every other, and installs this checkout into it.
#   deploy/setup-node.sh cpu|cuda [PIP_REQUIREMENT...]
set -eu

if [ ! -e "$HOME/venv" ]; then
    python3 -m pip install --target "$HOME/uv" uv
    "$HOME/uv/bin/uv" venv --seed --python 3.11.13 "$HOME/venv"
    # Ray runs each command in a shell that reads this file.
    echo 'export PATH="$HOME/venv/bin:$PATH"' >>"$HOME/.bashrc"
    echo 'export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled' >>"$HOME/.bashrc"
    # Packets and draws cost less inside their calls than in the object store.
    echo 'export RAY_max_direct_call_object_size=4000000' >>"$HOME/.bashrc"
fi
PATH="$HOME/venv/bin:$PATH" sh "$(dirname "$0")/install.sh" "$@"
