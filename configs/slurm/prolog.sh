#!/bin/sh
# Slurm's Prolog. Any failure here drains the node and requeues the job, so it fails only for a
# critical fault of the node itself: never for a user's job, a warning or a check that could not run.
# Set SchedulerParameters=nohold_on_prolog_fail, or Slurm also holds the job until it is released.
PATH=$PATH:/opt/gpuwatch/bin:/usr/local/bin:/usr/bin:/bin

# A driver that blocks must have its verdict before the check is cut off.
export GPUWATCH_GPUS_START_TIMEOUT="${GPUWATCH_GPUS_START_TIMEOUT:-45}"
report=$(timeout --kill-after=2 52 gpuwatch --once --no-stress --scope node 2>/dev/null)
# A fault is printed as soon as it is found, so it counts even if the check then ran out of time.
case $? in 2 | 124 | 137) ;; *) exit 0 ;; esac
fault=$(printf '%s\n' "$report" | grep -m 1 '^CRITICAL') || exit 0
logger -t gpuwatch -p daemon.crit -- "refusing job $SLURM_JOB_ID: $fault"
exit 1
