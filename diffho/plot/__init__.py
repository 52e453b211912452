"""Plots. Each takes matplotlib axes as `ax`, or makes its own, and returns them."""

from .channels import channels
from .curves import efficiency_map, filters, history, roc, sweep
from .dose import dose
from .frequencies import noise_power, transfer
from .images import clutter, covariance, samples, signal, template
from .scanner import geometry

__all__ = [
    "channels",
    "clutter",
    "covariance",
    "dose",
    "efficiency_map",
    "filters",
    "geometry",
    "history",
    "noise_power",
    "roc",
    "samples",
    "signal",
    "sweep",
    "template",
    "transfer",
]
