"""Checks a device and measures it, with no model: `engine doctor`."""

from engine.tools.doctor.examination import Examination, Finding
from engine.tools.doctor.speeds import Speed

__all__ = ["Examination", "Finding", "Speed"]
