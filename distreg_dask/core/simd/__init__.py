"""The building blocks of the compiled loops that use vector instructions."""
