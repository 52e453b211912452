"""One web page about a study, a sweep or an optimum."""

from .contents import report

__all__ = ["report"]
