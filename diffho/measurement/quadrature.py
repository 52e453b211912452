"""A few energies that stand for a whole spectrum."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.arrays import HIGHEST, Scalar, safe_divide
from .spectra import PerEnergy

# Bands are spaced evenly in log E over this ratio below the highest energy; the first reaches 0.
SPAN = 10.0
# An absorption edge below this, in keV, is too low for any photon there to cross an object.
LOWEST_EDGE = 8.0


def condensed(
    energies: PerEnergy, photons: PerEnergy, count: int, highest: Scalar, edges: Iterable[float]
) -> tuple[PerEnergy, PerEnergy]:
    """`count` energies, and two more for each absorption edge, with the photons at each.

    Each band of the spectrum becomes the two lines that have its first four moments, which is
    Gauss's rule: the weights are positive and cubics are summed exactly. Bands break at `edges`,
    so no line crosses one as the spectrum changes.
    """
    breaks = np.array(sorted(edge for edge in edges if edge > LOWEST_EDGE), energies.dtype)
    if len(energies) <= count + 2 * len(breaks):
        return energies, photons
    ratios = np.geomspace(1 / SPAN, 1, count // 2 + 1, dtype=energies.dtype)[1:-1]
    limits = jnp.concatenate([jax.lax.stop_gradient(highest) * ratios, breaks])
    band = (energies[:, None] >= limits).sum(1)
    member = band == np.arange(len(limits) + 1)[:, None]
    # The trace of photons gives a band that is still empty its proper derivatives.
    weights = member * (photons + 1e-14 * photons.sum())
    totals = weights.sum(1)
    weights = safe_divide(weights, totals[:, None])
    mean = jnp.matmul(weights, energies, precision=HIGHEST)
    offsets = energies - mean[:, None]
    variance = (weights * offsets**2).sum(1) + 1e-6
    skew = (weights * offsets**3).sum(1) / (2 * variance)
    root = jnp.sqrt(skew**2 + variance)
    # This form of the nearer line's offset, root − |skew|, does not cancel.
    far = jnp.where(skew < 0, skew - root, skew + root)
    near = -variance / far
    lines = jnp.concatenate([mean + near, mean + far])
    return lines, jnp.concatenate([totals * far / (far - near), totals * near / (near - far)])


def shared_lines(
    energies: PerEnergy, count: int, highest: Scalar, edges: Iterable[float]
) -> tuple[PerEnergy, Float[Array, "energy line"]]:
    """Lines that serve any weighting of a spectrum, and the matrix that takes its photons to them.

    A threshold may cut a band anywhere, so the lines cannot follow the photons as in `condensed`.
    The transmission is smooth, and in each band a cubic through four lines stands for it.
    """
    breaks = np.array(sorted(edge for edge in edges if edge > LOWEST_EDGE), energies.dtype)
    bands = max(count // 3, 3)
    if len(energies) <= 4 * (bands + len(breaks)):
        return energies, jnp.eye(len(energies), dtype=energies.dtype)
    ends = np.log(np.geomspace(1 / SPAN, 1, bands + 1, dtype=energies.dtype))
    ends = ends + jnp.log(jax.lax.stop_gradient(highest))
    limits = jnp.sort(jnp.concatenate([ends, jnp.clip(np.log(breaks), ends[0], ends[-1])]))
    middles, halves = (limits[1:] + limits[:-1]) / 2, jnp.maximum(jnp.diff(limits) / 2, 1e-6)
    places = jnp.clip(jnp.log(jnp.maximum(energies, 1e-3)), ends[0] + 1e-5, ends[-1] - 1e-5)[
        :, None
    ]
    is_inside = (limits[:-1] <= places) & (places < limits[1:])
    nodes = np.polynomial.legendre.leggauss(4)[0]
    across = jnp.where(is_inside, (places - middles) / halves, 0)[..., None]
    lagrange = np.linalg.inv(np.vander(nodes)).astype(energies.dtype)
    weights = ((lagrange[0] * across + lagrange[1]) * across + lagrange[2]) * across + lagrange[3]
    lines = jnp.exp(middles[:, None] + halves[:, None] * nodes.astype(energies.dtype))
    return lines.ravel(), (is_inside[..., None] * weights).reshape(len(energies), -1)
