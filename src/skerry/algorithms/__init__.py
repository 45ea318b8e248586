"""The mathematics of a step: advantages, each token's weight, and losses. Nothing here knows of models or ranks."""
