"""What a run writes to disk and a resume depends on: the event log, the episode store and the audit."""
