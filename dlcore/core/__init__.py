"""Tensors, operations, gradients, and the protocols that backends and the tracer fill."""
