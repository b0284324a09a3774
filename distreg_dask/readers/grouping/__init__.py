"""Checking and hashing a table's rows, and grouping them by bag out of core."""
