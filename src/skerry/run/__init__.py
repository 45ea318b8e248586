"""One run: training_run.py puts its parts together, and loop.py is the loop that they run in."""
