"""Threads and processes: where things run, and how they stop."""
