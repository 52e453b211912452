"""X-ray tubes' spectra: tabulated once by SpekPy, then smooth in kVp."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, Self, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.arrays import Real, Scalar, is_traced, namespace, on_host, to_device
from .._core.fields import choice, component, count, quantity, setting
from .._core.parts import Requirement
from .spectra import AbstractSpectrum, Layer, PerEnergy
from .tube_tables import LOWEST_KVP, build_grids, compute_envelope, get_log_ratio

# SpekPy's limits.
HIGHEST_KVP = {"W": 500, "Mo": 50, "Rh": 50}
# A usual tube's own filter, in mm. For tungsten it is the least that is allowed above 70 kV.
USUAL_FILTERS = {"W": ("aluminium", 2.5), "Mo": ("molybdenum", 0.03), "Rh": ("rhodium", 0.025)}


def _hermite_weights(place: Scalar, size: int) -> Array:
    """Weights on `size` evenly spaced values for their C¹ cubic at the fractional index `place`."""
    xp = namespace(place)
    values = np.eye(size, dtype=place.dtype)
    slopes = np.gradient(values, axis=0, edge_order=2)
    left = xp.clip(xp.floor(place), 0, size - 2)
    t = place - left
    ends = xp.asarray(np.stack([values[:-1], slopes[:-1], values[1:], slopes[1:]], 1))
    basis = [(1 + 2 * t) * (1 - t) ** 2, t * (1 - t) ** 2, t * t * (3 - 2 * t), t * t * (t - 1)]
    return (xp.stack(basis)[:, None] * ends[left.astype(np.int32)]).sum(0)


@final
class TubeSpectrum(AbstractSpectrum):
    """A tube's spectrum on its central ray, differentiable in `kvp` from `min_kvp` to `max_kvp`.

    `table` is filled in when it is left out. For tungsten up to 160 kV, at an anode angle of 7°,
    8°, 9°, 10°, 12°, 14° or 16°, it comes with diffho. Any other tube needs SpekPy.
    """

    # The table sums SpekPy's photons per cm² and keV over bins of 0.5 keV.
    output_unit: ClassVar[float] = 0.5 / 100

    filters: tuple[Layer, ...] | None = component(
        "all that the beam crosses; left out, a usual tube's filter; [] for none",
        Layer,
        many=True,
        default=None,
        kw_only=True,
    )
    kvp: Scalar = quantity("tube voltage", "kV", "positive")
    anode: str = choice("the target", *HIGHEST_KVP, kw_only=True)
    anode_angle: float = setting(
        "the target's angle in radians", default=math.radians(12), kw_only=True
    )
    min_kvp: int = count(
        "lowest kvp tabulated", 500, minimum=LOWEST_KVP, default=None, kw_only=True
    )
    max_kvp: int = count(
        "highest kvp tabulated", 500, minimum=LOWEST_KVP, default=None, kw_only=True
    )
    table: Float[Array, "kvp energy"] = quantity(
        "SpekPy's spectra; filled in if left out",
        shapes=((None, None),),
        default=None,
        kw_only=True,
    )
    table_made_for: str | None = eqx.field(
        static=True,
        default=None,
        kw_only=True,
        repr=False,
        metadata={"about": "if the tube is no longer this one, the table is made again"},
    )

    def _range(self) -> tuple[int, int]:
        """Mammography's voltages or CT's, widened to hold `kvp`, unless they are given."""
        known, limit = on_host(self.kvp), HIGHEST_KVP[self.anode]
        kvp = min(80.0, limit) if known is None else float(known)
        low, high = (20, 50) if kvp < 40 or limit == 50 else (40, 140)
        low = self.min_kvp or max(LOWEST_KVP, min(low, math.floor(kvp), self.max_kvp or limit))
        high = self.max_kvp or min(limit, max(high, math.ceil(kvp), low))
        if not (low <= high <= limit and LOWEST_KVP <= kvp <= limit):
            raise ValueError(
                f"TubeSpectrum needs {LOWEST_KVP} ≤ min_kvp ≤ kvp ≤ max_kvp ≤ {limit} kV for a "
                f"{self.anode} anode; got {low}, {kvp:g} and {high}."
            )
        return low, high

    def completed(self) -> dict[str, object]:
        if self.anode_angle > math.pi / 2:
            raise ValueError(f"TubeSpectrum.anode_angle is in radians; got {self.anode_angle:g}.")
        low, high = self._range()
        voltages, edges = build_grids(low, high)
        shape, table = (len(voltages), len(edges) - 1), self.table
        tube = f"{self.anode} at {self.anode_angle:.9g} rad, {low} to {high} kV"
        if table is None or self.table_made_for not in (None, tube):
            width = edges[1] - edges[0]
            rows = [get_log_ratio(self.anode, self.anode_angle, kvp, width) for kvp in voltages]
            # Past a row's own kVp its last ratio stands in, for the voltages just above it.
            padded = [np.pad(row, (0, shape[1] - len(row)), "edge") for row in rows]
            table = to_device(np.array(padded), self.kvp.dtype)
        if table.shape != shape:
            raise ValueError(
                f"TubeSpectrum.table must have shape {shape} for {low} to {high} kV; got "
                f"{table.shape}. Leave it out to have it made again."
            )
        filled = {"min_kvp": low, "max_kvp": high, "table": table, "table_made_for": tube}
        return filled | ({"filters": self._usual_filters()} if self.filters is None else {})

    @classmethod
    def converted(cls, name: str, value: object) -> object:
        is_bare = name == "filters" and isinstance(value, list | tuple) and not value
        return () if is_bare else super().converted(name, value)

    def _usual_filters(self) -> tuple[Layer]:
        return (Layer(*USUAL_FILTERS[self.anode]).astype(self.kvp.dtype),)  # type: ignore[arg-type]

    def rebuilt(self, changes: dict[str, object]) -> Self:
        stale: dict[str, object] = {"table_made_for": None} if "table" in changes else {}
        if changes.get("anode", self.anode) != self.anode:
            stale |= {"min_kvp": None, "max_kvp": None}
            own, usual = self.filters, self._usual_filters()
            is_alike = len({jax.tree.structure(own), jax.tree.structure(usual)}) == 1
            if is_alike and (is_traced(own) or eqx.tree_equal(on_host(own), on_host(usual))):
                stale["filters"] = None
        return super().rebuilt(stale | changes)

    def _is_tabulated(self) -> Array:
        return (self.min_kvp <= self.kvp) & (self.kvp <= self.max_kvp)

    def requirements(self) -> Iterator[Requirement]:
        yield (
            self._is_tabulated(),
            f"TubeSpectrum.kvp lies outside its table, which spans {self.min_kvp} to "
            f"{self.max_kvp} kV. Set min_kvp or max_kvp as well.",
        )
        yield from super().requirements()

    def unfiltered(self) -> tuple[PerEnergy, PerEnergy]:
        xp = namespace(self)
        voltages, edges = (
            x.astype(self.kvp.dtype) for x in build_grids(self.min_kvp, self.max_kvp)
        )
        place = (self.kvp - voltages[0]) / (voltages[1] - voltages[0])
        ratio = xp.exp((_hermite_weights(place, len(voltages))[:, None] * self.table).sum(0))
        ratio *= xp.where(self._is_tabulated(), 1, np.nan).astype(ratio.dtype)
        return xp.asarray((edges[:-1] + edges[1:]) / 2), ratio * compute_envelope(self.kvp, edges)

    def voltages(self) -> tuple[Real, Real]:
        return float(self.min_kvp), float(self.max_kvp)

    def highest_energy(self) -> Scalar:
        # The table's end, where that is near enough, keeps the results smooth in kvp.
        return jnp.minimum(self.unfiltered()[0].max(), 3.5 * self.kvp)


def breast_ct_spectrum(*, min_kvp: int = 40, max_kvp: int = 140) -> TubeSpectrum:
    """Tungsten at 80 kVp behind 0.8 mm of beryllium and 2.5 mm of aluminium."""
    layers: Any = (("beryllium", 0.8), ("aluminium", 2.5))
    kvp: Any = 80.0
    filters = tuple(Layer(*layer) for layer in layers)
    return TubeSpectrum(kvp=kvp, filters=filters, min_kvp=min_kvp, max_kvp=max_kvp)
