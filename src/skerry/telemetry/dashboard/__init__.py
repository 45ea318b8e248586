"""The dashboard: a read-only web page about runs, which is served on loopback or exported as one file."""
