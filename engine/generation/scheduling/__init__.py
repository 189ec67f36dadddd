"""Shares the steps of one model among its callers: the scheduler, its KV caches, and drafts."""
