"""Which groups run when, and what becomes of each."""
