"""Penalised weighted least squares."""

from .method import PWLS

__all__ = ["PWLS"]
