"""Simulators that step a batch of envs as tensors: one protocol, and one adapter per convention."""
