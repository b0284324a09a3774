"""The influence of points on a bag's prediction, and the populations that have most of it."""
