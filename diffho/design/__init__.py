"""Sweeps, optimisation, objectives and constraints."""

from .constraints import FixedDose, FixedPhotons
from .ensembles import mean_over, worst_over
from .functions import function_of
from .inverse import least_dose
from .optimization import optimize
from .optimum import OptimizationError, Optimum
from .sensitivity import sensitivity
from .sweeps import efficiency_map, sweep

__all__ = [
    "FixedDose",
    "FixedPhotons",
    "OptimizationError",
    "Optimum",
    "efficiency_map",
    "function_of",
    "least_dose",
    "mean_over",
    "optimize",
    "sensitivity",
    "sweep",
    "worst_over",
]
