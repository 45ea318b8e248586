"""Reports that are derived from a run's event log: metrics, the console, the diagnosis, trackers and the dashboard."""
