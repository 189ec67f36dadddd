"""Runs a chat template, which is a stranger's program, on messages, which are a stranger's text."""
