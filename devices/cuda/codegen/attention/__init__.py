"""Fused attention: flash attention, split-KV decoding, and a plain kernel that checks them."""
