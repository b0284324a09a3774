"""Timings beside the peers, and runs that are too long for the tests."""
