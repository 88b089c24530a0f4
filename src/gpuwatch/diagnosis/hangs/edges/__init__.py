"""One file for each way in which a process can wait for another of its job."""
