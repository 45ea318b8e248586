"""Reading tasks, and the order in which they come."""
