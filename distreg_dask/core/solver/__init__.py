"""Kernel ridge systems, solved by preconditioned block conjugate gradients."""

from distreg_dask.core.solver.falkon import solve_on_landmarks
from distreg_dask.core.solver.lockstep import Solution, solve
from distreg_dask.core.solver.problem import Operator, System

__all__ = ["Operator", "Solution", "System", "solve", "solve_on_landmarks"]
