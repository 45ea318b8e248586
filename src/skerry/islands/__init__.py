"""One policy trained by whole runs that come and go: the syncer, and an island's side of it."""
