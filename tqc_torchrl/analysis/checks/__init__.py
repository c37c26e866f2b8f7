"""Diagnostics for envs, collectors and replay buffers."""
