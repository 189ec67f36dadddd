"""Fused attention, for prefill and for decoding."""
