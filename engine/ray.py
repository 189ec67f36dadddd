"""Batch inference on Ray Data. It needs the extra `ray`."""

from engine.tools.ray import Predictor

__all__ = ["Predictor"]
