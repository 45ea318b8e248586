"""Finding the final answer in a reply, and comparing it with a gold answer."""
