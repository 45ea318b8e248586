"""The inference engine that is built into Skerry."""
