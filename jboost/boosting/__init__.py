"""A round of boosting, and the loops that run it."""
