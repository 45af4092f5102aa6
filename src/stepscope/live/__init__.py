"""Code that runs inside a training process."""
