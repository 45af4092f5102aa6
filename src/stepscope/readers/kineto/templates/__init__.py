"""Reads a large trace without making an object for each event.

Most events differ from an earlier one in their digits alone. So the JSON decoder sees one example
of each such template, which shows that all its events are valid, and where their fields stand.
It reads what the decoder would, except that it accepts a number with a leading zero.
"""
