"""Attention over shared prefixes, in training and in decoding."""
