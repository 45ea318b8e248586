"""Training: step.py packs a batch and calls the trainer, through client.py, in one process or on several ranks."""
