#!/usr/bin/env bash
# Runs both halves of examples/tour.cpp on two hosts with two cables. usage: tour_test.sh TOUR
set -euo pipefail

((EUID == 0)) || { echo "SKIPPED: the tour needs root, or scripts/cables --sandbox"; exit; }
cables=("$(dirname "$0")/../../scripts/cables" "tour$$")
work=$(mktemp -d)
trap '"${cables[@]}" down; rm -r "$work"' EXIT
"${cables[@]}" up open open
echo "10.88.0.2 box-b" >"$work/hosts"

"${cables[@]}" exec 1 timeout 60 "$1" serve >"$work/output" &
server=$!
for _ in {1..600}; do
  [[ -z $("${cables[@]}" exec 1 ss -Hltn 'sport = 7471') ]] || break
  sleep 0.05
done
# Each command in a host has a mount table of its own.
# shellcheck disable=SC2016
USBRDMA_LOG=info "${cables[@]}" exec 0 \
  sh -c 'mount --bind "$1" /etc/hosts && exec "$2" call' sh "$work/hosts" "$1" 2>&1 | tee "$work/log"
wait "$server"
grep -x "received 16 activations" "$work/output"
grep -c "lane tcp:cable[01] to .* is up" "$work/log" | grep -x 2
echo "1 passed, 0 failed"
