"""The kinds of finding, each with its evidence, its fixes and what the replay changes."""
