"""PyTorch profiler traces: the Chrome trace JSON that Kineto and torch's other writers produce."""

from stepscope.readers.kineto.traces import read, recognises

__all__ = ["read", "recognises"]
