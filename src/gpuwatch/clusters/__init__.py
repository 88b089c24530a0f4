"""One view of a job on many hosts.

Slurm or Kubernetes starts a sender, a command that prints snapshots, for each of the job's members.
A member is a node under Slurm, and a pod under Kubernetes.
"""
