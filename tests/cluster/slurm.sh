#!/usr/bin/env bash
# Usage: slurm.sh FOLDER COMMAND...
#
# Runs COMMAND beside a Slurm of one node with 4 CPUs, whose state is in FOLDER. Start it as root in
# namespaces of its own, which end the daemons with it.
set -euo pipefail
PATH=$PATH:/usr/sbin
state=$1
shift

ip link set lo up
# The daemons' getaddrinfo needs an address besides 127.0.0.1.
ip address add 127.0.0.2/8 dev lo
hostname localhost
mkdir "$state/controller" "$state/node"
(umask 077 && head -c 128 /dev/urandom >"$state/munge.key")
munged --force --key-file "$state/munge.key" --socket "$state/munge" --pid-file "$state/munge.pid" \
  --log-file "$state/munge.log" --seed-file "$state/munge.seed" 2>/dev/null

export SLURM_CONF=$state/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$state/munge
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/slurmd.log
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 State=IDLE
PartitionName=all Nodes=ALL Default=YES
END
slurmctld
slurmd
"$@"
