"""Exact, differentiable Hotelling observer efficiency for task-based CT design.

The public names are listed in `__init__.pyi` and load on first use.
"""

import sys
from pathlib import Path

import lazy_loader

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# Importing `_core` loads JAX and turns on 64-bit mode before a program makes its first array.
# The `diffho` command makes none of its own, so its `--help` need not wait.
if Path(sys.argv[0]).stem != "diffho":
    from . import _core  # noqa: F401
