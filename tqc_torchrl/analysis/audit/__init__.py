"""Critic audit: compares value estimates with Monte Carlo returns of the frozen policy."""
