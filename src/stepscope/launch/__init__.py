"""Starts a script metered and profiled: locally, under torchrun, nsys or Slurm."""
