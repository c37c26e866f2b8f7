"""Environment construction, validation, stepping and evaluation."""
