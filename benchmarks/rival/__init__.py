"""The default fit beside its rival: a group-by, and LightGBM on the aggregates."""
