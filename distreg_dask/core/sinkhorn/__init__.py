"""The solvers of entropic optimal transport behind the Sinkhorn embedding."""
