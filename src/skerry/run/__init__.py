"""Putting the parts together for one run."""
