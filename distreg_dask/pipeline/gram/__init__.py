"""The stage that tiles the Gram matrix, and the operators that multiply by it."""
