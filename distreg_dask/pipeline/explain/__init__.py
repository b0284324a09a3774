"""Explaining predictions: each point's influence, and its sums over types and populations."""
