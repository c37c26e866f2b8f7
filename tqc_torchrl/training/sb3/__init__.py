"""Converts a TQC model that sb3-contrib saved into a run directory. It needs neither sb3 nor its pickles."""
