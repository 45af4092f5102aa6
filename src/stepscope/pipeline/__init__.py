"""Finds inputs, summarises them rank by rank and holds the result."""
