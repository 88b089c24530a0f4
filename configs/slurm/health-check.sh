#!/bin/sh
# Slurm's HealthCheckProgram. It drains this node for a critical fault of its own, and never for
# a user's job, a warning or a check that could not run. It never resumes a node.
PATH=$PATH:/opt/gpuwatch/bin:/usr/local/bin:/usr/bin:/bin
node=${SLURMD_NODENAME:-$(hostname -s)}

# Slurm kills this program after 60 s, so a driver that blocks must have its verdict before then.
export GPUWATCH_GPUS_START_TIMEOUT="${GPUWATCH_GPUS_START_TIMEOUT:-45}"
report=$(timeout --kill-after=2 52 gpuwatch --once --no-stress --scope node 2>/dev/null)
# A fault is printed as soon as it is found, so it counts even if the check then ran out of time.
case $? in 2 | 124 | 137) ;; *) exit 0 ;; esac
fault=$(printf '%s\n' "$report" | sed -n 's/^CRITICAL  *//p' | head -n 1 | tr -d '"' | cut -c 1-200)
[ -n "$fault" ] || exit 0

# Whoever drained it first keeps their reason.
case $(sinfo --noheader --nodes="$node" --format=%T) in
*drain* | *down*) exit 0 ;;
esac
exec scontrol update NodeName="$node" State=DRAIN Reason="gpuwatch: $fault"
