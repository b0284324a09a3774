"""Scores, baselines, calibration and learning curves, all based on held-out predictions."""
