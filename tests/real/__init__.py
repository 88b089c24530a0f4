"""Real frameworks, struck by seeded faults. See docs/test-bed.md."""
