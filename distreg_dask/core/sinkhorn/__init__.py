"""The solvers of entropic optimal transport behind the Sinkhorn embedding.

`potentials` is the entry point. `dual` is the default solver, which takes its Newton steps from
`newton` and its passes over the transport plan from `float64` and `float32`. With a small
reference, `small` first solves the bags that are easy. `pot` calls POT's solver, and `failures`
handles the bags for which no solver converges. The notation and the terms that they share are
defined in `float64`.
"""
