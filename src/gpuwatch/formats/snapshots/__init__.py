"""Snapshots: gpuwatch's own files, each of which holds the evidence from one host."""
