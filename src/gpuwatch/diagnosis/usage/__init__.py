"""Where a job's time goes, and what keeps its GPU waiting."""
