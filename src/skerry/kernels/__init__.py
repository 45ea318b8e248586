"""Skerry's own compiled kernels. All are optional."""
