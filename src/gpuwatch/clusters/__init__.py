"""One view of a job on many hosts. Slurm or Kubernetes starts a sender on each."""
