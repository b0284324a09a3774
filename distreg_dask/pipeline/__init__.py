"""The stages of a run, written once against a store and an executor."""
