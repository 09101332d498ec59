#!/bin/sh
# A trainer with two workers. Alone, it gets a group of its own with the strategy that it is given. Under a tuner that
# has turned inheritance on, the same line runs the workers in the trial's group.
#
# Usage: trainer.sh [pack|spread]
exec billet run --gang 2 --strategy "${1:-pack}" --env "RATE=${RATE:-default}" -- \
    sh -c 'echo "worker $RANK of $WORLD_SIZE: rate $RATE, node $BILLET_NODE, $BILLET_PLACEMENT_GROUP"'
