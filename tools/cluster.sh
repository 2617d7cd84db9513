#!/bin/bash
# Run a command beside a real SLURM of two CPU nodes, which ends with the command:
#
#   sudo tools/cluster.sh .venv/bin/ssl3d doctor
#
# It needs root and Debian's slurm-wlm, munge and iproute2. The daemons live in network and process
# namespaces of their own, where only loopback exists, so several clusters can run side by side.
# The partition `high` preempts `main`. CLUSTER_CONF adds lines to slurm.conf.
set -euo pipefail

if [ "${1-}" != --inside ]; then
    export CLUSTER_DIR=${CLUSTER_DIR:-$(mktemp -d)}
    trap 'rm -rf "$CLUSTER_DIR"' EXIT
    unshare --net --pid --fork --mount-proc --kill-child bash "$0" --inside "$@"
    exit
fi
shift

ip link set lo up
ip addr add 127.0.0.2/8 dev lo # without a second address, SLURM's getaddrinfo fails

D=$CLUSTER_DIR
chmod 755 "$D"
export SLURM_CONF=$D/slurm.conf GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1 PATH=$PATH:/usr/sbin
cat > "$SLURM_CONF" << END
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=$D/munge.sock,cred_expire=10
StateSaveLocation=$D/state
SlurmdSpoolDir=$D/%n
SlurmctldPidFile=$D/slurmctld.pid
SlurmdPidFile=$D/%n.pid
SlurmctldLogFile=$D/slurmctld.log
SlurmdLogFile=$D/%n.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillWait=30
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
${CLUSTER_CONF-}
NodeName=127.0.0.[2-3] NodeHostname=localhost Port=[17001-17002] CPUs=4 RealMemory=8000
PartitionName=main Nodes=ALL Default=YES
PartitionName=high Nodes=ALL PriorityTier=2
END

mungekey --create --keyfile="$D/munge.key"
munged --key-file="$D/munge.key" --socket="$D/munge.sock" --pid-file="$D/munge.pid" \
    --log-file="$D/munge.log" --seed-file="$D/munge.seed"
slurmctld
slurmd -N 127.0.0.2
slurmd -N 127.0.0.3
timeout 120 srun --quiet --nodes=2 true < /dev/null

"$@"
exit # not a tail call: as process 1, this shell must stay to reap the daemons' orphans
