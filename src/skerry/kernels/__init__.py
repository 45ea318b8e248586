"""Skerry's own kernels: compiled CPU loops and Triton. All are optional, and choice.py decides which a model uses."""
