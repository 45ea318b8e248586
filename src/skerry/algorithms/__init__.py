"""Pure functions: advantages, loss weights and losses."""
