"""The training loop, the builders of its components, and sweeps."""
