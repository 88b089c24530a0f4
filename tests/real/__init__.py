"""Real frameworks, struck by seeded faults. See docs/testing.md."""
