#!/bin/sh
# A tuner that reserves one group for each trial, and runs the unchanged trainer in it.
set -eu
trainer=$(dirname "$0")/trainer.sh

trial() {
    # The time-out frees the group even if this script is killed.
    billet group create-or-get "trial-$1" --bundle 2:CPU=1 --idle-timeout 1m --wait 10m >/dev/null
    trap 'billet group remove "trial-$rate"' EXIT
    # The trainer only coordinates, so it leaves the group's CPUs to its workers.
    billet run --group "trial-$1" --inherit-placement-group --resources CPU=0 --env "RATE=$1" -- "$trainer" spread
}

trials=
for rate in 0.1 0.01 0.001; do
    (trial "$rate") &
    trials="$trials $!"
done
for pid in $trials; do wait "$pid"; done
