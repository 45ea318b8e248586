"""Loading, attention over shared prefixes and the log-prob head: shared by engine and trainer."""
