#!/bin/bash
# The administrator's commands on the login host of tools/cluster.sh, where this file is on PATH as `site`:
#
#   site user COMMAND...    run it as `researcher`
#   site slow NODE RATE     limit the node's link in both directions, to a rate like 1gbit
#   site cut NODE           drop all its packets, while its processes and the file system go on
#   site mend NODE          undo both
#   site kill NODE          end all its processes at once, as a power failure does
#   site start NODE         boot it
set -euo pipefail
D=${CLUSTER_DIR:?This command works only inside tools/cluster.sh.}
action=$1
shift
if [ "$action" = user ]; then
    HOME=$D/home TMPDIR=$D/tmp USER=researcher LOGNAME=researcher \
        exec setpriv --reuid=researcher --regid=researcher --clear-groups "$@"
fi

node=$1 number=${1#n}
on_node() { nsenter --target "$(< "$D/$node.host")" --net "$@"; }

case $action in
    slow)
        limit=(root tbf rate "$2" burst 256kb latency 100ms)
        tc qdisc replace dev "$node" "${limit[@]}"
        on_node tc qdisc replace dev eth0 "${limit[@]}" ;;
    cut) ip link set "$node" nomaster ;;
    mend)
        tc qdisc replace dev "$node" root pfifo
        on_node tc qdisc replace dev eth0 root pfifo
        ip link set "$node" master switch ;;
    kill)
        ip link delete "$node"
        kill -KILL "$(< "$D/$node.host")" ;;
    start)
        unshare --net --uts --pid --fork --mount-proc --kill-child "$0" boot "$node" \
            < /dev/null &> "$D/$node.boot" &
        echo $! > "$D/$node.host"
        until [ ! "/proc/$!/ns/net" -ef /proc/self/ns/net ]; do sleep 0.01; done
        ip link add "$node" up master switch type veth \
            peer name eth0 address "02:00:00:00:01:0$number" netns $! ;;
    boot)
        hostname "host$number"
        # Debian gives a host's own name a loopback address, which is of no use to the other hosts.
        sed "s/.* host$number\$/127.0.1.1 host$number/" /etc/hosts > "$D/etc/hosts.$node"
        mount --bind "$D/etc/hosts.$node" /etc/hosts
        mount -t tmpfs tmpfs /mnt
        ip link set lo up
        until ip link set eth0 up; do sleep 0.01; done
        ip address add "192.0.2.$number/24" dev eth0
        rm -f "$D/$node.pid"
        slurmd -b -N "$node"
        while true; do sleep 3600; done ;; # As process 1, this shell reaps the jobs' orphans.
    *) echo "Unknown action '$action'. The top of $0 lists them." >&2; exit 2 ;;
esac
