"""Prefix-tree packing, the trainer and its checkpoints."""
