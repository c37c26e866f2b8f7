"""Run configuration: schema, presets and resolution. This package does not import torch."""
