"""The stages that work on patches of bags: the local solver, and the checks that use a few."""
