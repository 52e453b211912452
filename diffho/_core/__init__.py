"""What every other package stands on. Nothing here knows about CT."""

import os

import jax

# Image covariances have condition numbers past 1e15, so 64-bit is the default.
if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)
