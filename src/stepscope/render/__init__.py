"""Turns results into text, JSON, HTML and Perfetto traces. Computes nothing."""
