"""A read-only page about runs."""
