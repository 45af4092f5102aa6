"""Definitions that the live and the reading side share. Standard library only."""
