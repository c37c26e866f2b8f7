"""Evaluation, learning curves, critic audits and env checks."""
