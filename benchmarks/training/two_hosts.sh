#!/bin/sh
# Run a torchrun job as two hosts: two network namespaces joined by a virtual cable.
#
#     sudo benchmarks/training/two_hosts.sh examples/two_tower.py train.csv test.csv
#     sudo benchmarks/training/two_hosts.sh -m manyhot train log.csv --label click --out model
#
# It works inside namespaces of its own, so the machine's network is left as it is. Needs Linux.
set -eu
if [ -z "${INSIDE_NAMESPACES:-}" ]; then
    INSIDE_NAMESPACES=1 exec unshare --net --mount "$0" "$@"
fi
mount -t tmpfs none /run
ip link add cable0 type veth peer name cable1
for host in 0 1; do
    ip netns add "host$host"
    ip link set "cable$host" netns "host$host"
    ip -n "host$host" address add "192.0.2.$((host + 1))/24" dev "cable$host"
    ip -n "host$host" link set "cable$host" up
    ip -n "host$host" link set lo up
done

run_host() {
    host=$1
    shift
    GLOO_SOCKET_IFNAME="cable$host" OMP_NUM_THREADS=1 ip netns exec "host$host" \
        torchrun --nnodes 2 --node-rank "$host" --master-addr 192.0.2.1 "$@"
}

run_host 1 "$@" &
run_host 0 "$@"
wait $!
for host in 0 1; do
    echo "host $host sent $(ip netns exec "host$host" cat "/sys/class/net/cable$host/statistics/tx_bytes") bytes"
done
