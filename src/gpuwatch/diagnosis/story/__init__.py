"""A log as its job's story: its runs, what each survived, and how the last one ended."""
