#!/bin/bash
# Run a command on the login host of a real SLURM site, which ends with the command:
#
#   sudo tools/cluster.sh .venv/bin/ssl3d doctor    as `researcher`, who has no privileges
#   sudo tools/cluster.sh --root bash               as the administrator, with tools/site.sh as `site`
#
# It needs root and Debian's slurm-wlm, slurmdbd, mariadb-server, munge and iproute2. All of it lives in
# namespaces of its own, with no route out, so several sites can run side by side.
#
# Nodes n1 to n3 are the hosts host1 to host3, each with a /mnt of its own as scratch. The partition `high`
# preempts `main`, `private` is another lab's, and `secret` is hidden. The user's accounts are `lab` and `mine`.
#
#   CLUSTER_CONF      further lines for slurm.conf
#   CLUSTER_MAX_JOBS  the cap on the user's queued jobs, by default 50
#   CLUSTER_PATHS     folders, parted by colons, that the user must reach although a parent is private
#   CLUSTER_DIR       an empty folder for the site's state, which is deleted afterwards
set -euo pipefail
tools=$(realpath "$(dirname "$0")")

if [ "${1-}" != --inside ]; then
    export CLUSTER_DIR=${CLUSTER_DIR:-$(mktemp -d)}
    trap 'rm -rf "$CLUSTER_DIR"' EXIT
    unshare --net --uts --pid --fork --mount-proc --kill-child bash "$tools/cluster.sh" --inside "$@"
    exit
fi
shift
D=$CLUSTER_DIR
export SLURM_CONF=$D/slurm.conf OMP_NUM_THREADS=1 PATH=$D/bin:$PATH:/usr/sbin

# Here alone, a private folder such as /root is replaced by one that holds nothing but the given paths.
open_paths() {
    local path parent closed=()
    for path; do
        mount --rbind --mkdir "$path" "$D/opened$path"
        for ((parent = 1; parent < ${#path}; parent++)); do
            if [ "${path:parent:1}" = / ] && [ -z "$(find "${path::parent}" -maxdepth 0 -perm -o=x)" ]; then
                closed+=("${path::parent}")
                break
            fi
        done
    done
    for parent in "${closed[@]}"; do mount -t tmpfs -o mode=755 tmpfs "$parent"; done
    for path; do [ -e "$path" ] || mount --rbind --mkdir "$D/opened$path" "$path"; done
    umount --recursive --lazy "$D/opened"
}

replace() { cat > "$D/etc/$1" && mount --bind "$D/etc/$1" "/etc/$1"; }

chmod 755 "$D"
mkdir -p "$D"/{bin,etc,home,tmp,opened,database}
mount -t tmpfs tmpfs "$D/opened"
mount -t tmpfs tmpfs "$D/database"
python=$(realpath "$(PATH=$tools/../.venv/bin:$PATH command -v python3)")
IFS=: read -ra paths <<< "${CLUSTER_PATHS-}"
open_paths "${tools%/*}" "${python%/bin/*}" "${paths[@]}"
ln -s "$tools/site.sh" "$D/bin/site"

{ cat /etc/passwd; echo "researcher:x:4321:4321::$D/home:/bin/bash"; } | replace passwd
{ cat /etc/group; echo researcher:x:4321:; } | replace group
printf '%s: files\n' passwd group hosts | replace nsswitch.conf
printf '%s\n' "127.0.0.1 localhost" "192.0.2.100 login" 192.0.2.{"1 host1","2 host2","3 host3"} | replace hosts
chown researcher: "$D"/{home,tmp}

hostname login
ip link set lo up
ip link add switch address 02:00:00:00:00:01 up type bridge
ip address add 192.0.2.100/24 dev switch

cat > "$SLURM_CONF" << END
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket=$D/munge.sock,cred_expire=10
StateSaveLocation=$D/state
SlurmdSpoolDir=$D/%n
SlurmctldPidFile=$D/slurmctld.pid
SlurmdPidFile=$D/%n.pid
SlurmctldLogFile=$D/slurmctld.log
SlurmdLogFile=$D/%n.log
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=login
AccountingStoragePass=$D/munge.sock
AccountingStorageEnforce=limits,qos
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdTimeout=20
ReturnToService=2
KillWait=30
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
${CLUSTER_CONF-}
NodeName=n[1-3] NodeHostname=host[1-3] NodeAddr=192.0.2.[1-3] CPUs=4 RealMemory=8000
PartitionName=main Nodes=n[1-3] Default=YES MaxTime=7-0
PartitionName=high Nodes=n[1-3] PriorityTier=2 MaxTime=7-0
PartitionName=private Nodes=n[1-3] AllowAccounts=otherlab
PartitionName=secret Nodes=n[1-3] Hidden=YES
END
install --mode=600 /dev/stdin "$D/slurmdbd.conf" << END
AuthInfo=socket=$D/munge.sock
DbdHost=login
SlurmUser=root
PidFile=$D/slurmdbd.pid
LogFile=$D/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
END

until_it_works() {
    timeout 60 sh -c 'until "$@"; do sleep 0.1; done' - "$@" < /dev/null &> /dev/null || timeout 10 "$@"
}

database=(--no-defaults --user=root --datadir="$D/database" --tmpdir="$D/database" --innodb-log-file-size=8M)
mariadb-install-db "${database[@]}" --skip-test-db --skip-name-resolve &> "$D/mariadb.log"
mariadbd "${database[@]}" --socket="$D/database/socket" --bind-address=127.0.0.1 --skip-grant-tables \
    < /dev/null &>> "$D/mariadb.log" &
mungekey --create --keyfile="$D/munge.key"
munged --key-file="$D/munge.key" --socket="$D/munge.sock" --pid-file="$D/munge.pid" \
    --log-file="$D/munge.log" --seed-file="$D/munge.seed"
until_it_works test -S "$D/database/socket"
slurmdbd
until_it_works sacctmgr --immediate add cluster test
{
    sacctmgr --immediate add account lab,mine,otherlab
    sacctmgr --immediate add user researcher account=lab,mine defaultaccount=lab
    sacctmgr --immediate modify qos normal set MaxSubmitJobsPerUser="${CLUSTER_MAX_JOBS:-50}"
} > /dev/null
slurmctld
for node in n1 n2 n3; do site start "$node"; done
until_it_works site user srun --nodes=3 true

if [ "${1-}" = --root ]; then
    "${@:2}"
else
    SSL3D_WORKSPACE=${SSL3D_WORKSPACE:-$D/home/workspace} site user "$@"
fi
exit # This is no tail call: as process 1, this shell must stay to reap the daemons' orphans.
