"""Kernel ridge systems, solved by preconditioned block conjugate gradients."""

from distreg_dask.core.solver.exact import solve
from distreg_dask.core.solver.falkon import solve_on_landmarks
from distreg_dask.core.solver.systems import Operator, Solution, StopReason, System

__all__ = ["Operator", "Solution", "StopReason", "System", "solve", "solve_on_landmarks"]
