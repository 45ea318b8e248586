"""The tape, the stored episodes, and the reports that are derived from them."""
