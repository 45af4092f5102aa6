"""`table memory`, and the report's memory figures. docs/memory.md states the rules."""

from stepscope.analysis.memory.capture import of_capture
from stepscope.analysis.memory.peak import CAPTION_COLUMNS, combine, curve, overview

__all__ = ["CAPTION_COLUMNS", "combine", "curve", "of_capture", "overview"]
