"""The optimization step: optimizer, compilation and CUDA graph capture."""
