"""Engines sample tokens: ids in, ids with log-probs and policy versions out."""
