"""Run directories, checkpoints, policy files and format migrations."""
