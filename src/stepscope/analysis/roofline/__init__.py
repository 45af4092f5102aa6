"""`table roofline`, and FLOP utilisation from shapes. docs/roofline.md states the rules."""

from stepscope.analysis.roofline.capture import of_capture
from stepscope.analysis.roofline.rates import combine, utilisation

__all__ = ["combine", "of_capture", "utilisation"]
