#!/bin/sh
# Deletes a launcher's cluster once it has had no job for ten minutes. It runs on the head:
#   ray exec deploy/aws.yaml --tmux "sh qfleet/deploy/release.sh"
# Not `ray exec --stop`, which in Ray 2.61 calls a command that is gone, and leaves the workers on.
set -u

[ -e "$HOME/ray_bootstrap_key.pem" ] || { echo "Run this on a cluster's head." >&2 && exit 2; }
python "${0%/*}/wait_until_idle.py" "$@" || exit

cluster="$HOME/ray_bootstrap_config.yaml"
ray stop # or the autoscaler would replace the workers
# The workers go first, since nothing can delete them once the head has gone.
for _ in 1 2 3 4 5; do
    ray down -y --workers-only "$cluster" && ray down -y "$cluster" && break
    sleep 60
done
sudo shutdown -h now
