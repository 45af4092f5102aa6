"""What to fix, with its evidence and the time that it would save a step."""
