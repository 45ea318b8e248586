"""The models: how they are built, and the forward passes that training and the embedded engine run."""
