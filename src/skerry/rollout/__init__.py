"""The sources of batches: which groups of episodes run when, and what becomes of each."""
