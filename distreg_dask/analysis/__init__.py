"""Analyses of a study that make no model: cross-validation, importances and learning curves."""
