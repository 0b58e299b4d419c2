#!/bin/sh
# Installs this checkout into the active Python environment. The image and the cloud machines use it.
#   deploy/install.sh cpu|cuda [PIP_REQUIREMENT...]
set -eu

case "${1:-}" in
cpu) build=cpu ;;
cuda) build=cu126 ;;
*) echo "usage: install.sh cpu|cuda [PIP_REQUIREMENT...]" >&2 && exit 2 ;;
esac
shift
# torch reads the GPU's utilisation through this.
[ "$build" = cpu ] || set -- nvidia-ml-py "$@"

python -m pip install torch==2.13.0 --index-url "https://download.pytorch.org/whl/$build"
# Every node of a cluster needs the very same Ray.
python -m pip install "$(cd "$(dirname "$0")/.." && pwd)[gcs,jobs,redis,s3]" ray==2.61.0 "$@"
