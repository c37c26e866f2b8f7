"""Inference with trained policies, and ONNX export."""
