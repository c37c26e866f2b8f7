"""Rollout sources: in-process, multi-process and Ray collectors."""
