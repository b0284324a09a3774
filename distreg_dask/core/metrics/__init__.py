"""Scores, calibration and learning curves, all computed from held-out predictions."""
