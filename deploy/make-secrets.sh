#!/bin/sh
# Writes the secrets that docker-compose.yml needs to .env, which only you can read.
set -euC
umask 077

[ ! -e .env ] || { echo ".env exists, and is left as it is." >&2 && exit 1; }
for name in RAY_AUTH_TOKEN REDIS_PASSWORD GRAFANA_PASSWORD; do
    echo "$name=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')"
done >.env
