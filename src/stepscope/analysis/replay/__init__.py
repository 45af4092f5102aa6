"""Replays captured steps as a dependency graph, to predict the step time after a change."""
