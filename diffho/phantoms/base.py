"""What every object offers, and sums of them."""

import abc
import math
import operator
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self, final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._core import paths
from .._core.arrays import Real, Scalar, namespace, per_axis
from .._core.fields import POINT, choice, component, quantity
from .._core.parts import Part
from ..geometry import Grid, Rays
from ..geometry.patches import PatchData
from ..geometry.upright import FAR, UprightViews, Vector
from .edges import Crossing
from .lines import cut_span, total
from .materials import Material, material_field
from .silhouettes import Contour

# The ways to say what a shape is made of.
FILLINGS = ("attenuation", "material", "hounsfield")
# The points along x, y and z that stand for a shape's substance.
PROBES = (24, 24, 12)
# The points along each axis that give the volume of a shape with no formula for it.
VOLUME_POINTS = 48


class MaterialTerm(NamedTuple):
    """The profile of `shape` times a density, in g/cm³, for each substance.

    The substance None attenuates 1/mm at every energy.
    """

    shape: "AbstractShape"
    densities: dict[str | None, Scalar]


class AbstractPhantom(Part):
    """An attenuation map: a shape, or shapes joined with `+`."""

    @abc.abstractmethod
    def shapes(self) -> tuple["AbstractShape", ...]: ...

    def __add__(self, other: "AbstractPhantom") -> "Sum":
        return Sum(self.shapes() + other.shapes())

    def line_integrals(self, rays: Rays) -> PatchData:
        return total(shape.peak() * shape.path_lengths(rays) for shape in self.shapes())

    def sample(self, grid: Grid) -> Float[Array, "*image"]:
        """The attenuation at each pixel's centre, in 1/mm."""
        points: tuple[Real, ...] = per_axis(grid.coordinates(), 3, 0.0)
        values = total(shape.peak() * shape.profile(points) for shape in self.shapes())
        return jnp.broadcast_to(values, grid.shape)

    def moved(self, shift: Float[Array, " axis"]) -> "AbstractPhantom":
        return Sum.unchecked(parts=tuple(shape.moved(shift) for shape in self.shapes()))


class AbstractShape(AbstractPhantom):
    """A profile with peak 1, filled with an `attenuation`, a `material` or a `hounsfield` contrast.

    A material takes the place of what lies under it; the other two are added to that.
    A 2-D shape is uniform along z. A fan beam sees the plane z = 0 of a 3-D one.
    """

    # Evenly spaced rays sample a sharp edge poorly, however many there are.
    is_smooth: ClassVar[bool] = False
    # Whether its profile is 1 all through `span`.
    is_uniform: ClassVar[bool] = False
    # Whether its profile has measurement noise, so that one point is a poor sample of it.
    is_noisy: ClassVar[bool] = False

    attenuation: Scalar | None = quantity(
        "peak, added to what lies under it", "1/mm", default=None, kw_only=True
    )
    material: Material | None = material_field(
        "in place of attenuation: a name or a Material", default=None, kw_only=True
    )
    hounsfield: Scalar | None = quantity(
        "in place of attenuation: peak contrast, in thousandths of water's attenuation",
        "HU",
        default=None,
        kw_only=True,
    )
    displaces: bool | None = choice(
        "False adds a material to what lies under it, as a contrast agent",
        None,
        True,
        False,
        kw_only=True,
    )
    center: Float[Array, " axis"] = quantity(
        "(x, y[, z]); a signal's is relative to task.position",
        "mm",
        shapes=POINT,
        default=(0.0, 0.0),
        kw_only=True,
    )
    angle: Scalar = quantity("rotation about z, from x towards y", "rad", default=0.0, kw_only=True)

    @abc.abstractmethod
    def local_path_lengths(self, origin: Vector, direction: Vector) -> PatchData:
        """∫ profile(origin + t·direction) dt, in the shape's own centred, unrotated axes."""

    @abc.abstractmethod
    def local_profile(self, point: Vector) -> Array: ...

    @abc.abstractmethod
    def outline(self) -> tuple[Real, Real, Real]:
        """The semi-axes, in its own axes, of an elliptic cylinder that holds it. z may be infinite.

        Like `finest_detail`, it also runs on NumPy leaves: use operators or `arrays.namespace`.
        """

    @abc.abstractmethod
    def finest_detail(self) -> Real:
        """The width of its narrowest part, in mm."""

    @abc.abstractmethod
    def edge_bins(self, views: UprightViews, in_plane: bool) -> Float[Array, "edge view"]:
        """Bins, from the origin's shadow, between which its own shadow is smooth and simple.

        `in_plane` asks for those of its cut by the plane z = 0.
        """

    @abc.abstractmethod
    def edge_rows(self, crossing: Crossing) -> list[Float[Array, "edge plane"]]:
        """The same for the rows, in vertical planes of rays. A 2-D shape has none."""

    def reach(self) -> tuple[Real, Real]:
        """The radius and half-height of an upright cylinder, about `center`, that holds it all."""
        x, y, half_height = self.outline()
        return namespace(self).maximum(x, y), half_height

    def bounds(self) -> tuple[tuple[Real, ...], tuple[Real, ...]]:
        """The least and the greatest (x, y, z) that it reaches. It also runs on NumPy leaves."""
        center, (bottom, top), (x, y) = per_axis(self.center, 3, 0.0), self._ends(), self._sides()
        low, high = (-x, -y, bottom), (x, y, top)
        return tuple(map(operator.add, center, low)), tuple(map(operator.add, center, high))

    def extent(self) -> tuple[Array, Array, Real]:
        """The middle and the half-sides of a box round its substance, and a cylinder's radius.

        It also runs on NumPy leaves.
        """
        xp = namespace(self)
        low, high = (xp.clip(xp.asarray(corner), -FAR, FAR) for corner in self.bounds())
        return (low + high) / 2, (high - low) / 2, self.reach()[0]

    def compute_bounding_circle(self) -> tuple[tuple[Real, ...], Real]:
        """The centre (x, y) and the radius of a circle that holds its substance at every z."""
        return per_axis(self.center, 3, 0.0)[:2], self.reach()[0]

    def _sides(self) -> tuple[Real, Real]:
        """How far it reaches from its centre along the scanner's x and y."""
        xp, (a, b, _) = namespace(self), self.outline()
        cos, sin = xp.cos(self.angle), xp.sin(self.angle)
        return xp.sqrt((a * cos) ** 2 + (b * sin) ** 2), xp.sqrt((a * sin) ** 2 + (b * cos) ** 2)

    def _ends(self) -> tuple[Real, Real]:
        """Its lowest and highest z, from its centre."""
        return -self.outline()[2], self.outline()[2]

    def coverage(self, point: tuple[Real, ...], pitch: Real, in_plane: bool) -> Array:
        """About the share of a voxel at `point` that it fills, or `in_plane` of a pixel."""
        return self.profile(point)

    def contours(self) -> list[Contour]:
        """Ellipsoids between whose silhouettes its shadow is smooth, from any direction."""
        a, b, height = self.outline()
        side = self._contour((a, b, None))
        if self.is_endless:
            return [side]
        return [side, *(self._contour((a, b, 0.0), (0.0, 0.0, s * height)) for s in (-1, 1))]

    def _contour(self, radii: Sequence[Real | None], at: tuple[Real, ...] = (0, 0, 0)) -> Contour:
        """One about a point in its own axes. Without a third radius it is endless along z."""
        return Contour(self.in_scanner(at), per_axis(radii, 3), self.angle)

    def _radial_share(self, point: tuple[Real, ...], radii: Sequence[Real]) -> Array:
        """Σ (x/radius)² in its own axes. It also runs on NumPy leaves."""
        return sum((x / radius) ** 2 for x, radius in zip(self._local(point), radii, strict=False))  # type: ignore[return-value]

    def contains(self, point: tuple[Real, ...]) -> Bool[Array, "*point"]:
        """Whether (x, y, z) lies in its substance. It also runs on NumPy leaves."""
        a, b, height = self.outline()
        return (self._radial_share(point, (a, b)) < 1) & (abs(self._local(point)[2]) < height)

    def voxels(self) -> Array | None:
        """Its image, if it is made of one."""
        return None

    def section(self) -> Real:
        """The area, over π, that it covers in the plane."""
        return math.prod(self.outline()[:2])

    def core(self) -> tuple[Real, ...]:
        """The point (x, y, z) at which it takes the place of other tissue."""
        return per_axis(self.center, 3, 0.0)

    def probes(self) -> tuple[Vector, Array]:
        """Points in its own axes, and the weights that make them stand for its substance."""
        a, b, height = self.outline()
        units = (np.indices(PROBES).reshape(3, -1) + 0.5) * 2 / np.c_[[*PROBES]] - 1
        x, y, z = units.astype(self.center.dtype)
        points = (a * x, b * y, jnp.where(jnp.isinf(height), 0, height) * z)
        return points, jnp.broadcast_to(self.local_profile(points), x.shape)

    def rough_line_integral(self) -> Real:
        """The order of size of its line integrals, with a material taken as water at 60 keV."""
        if self.material is not None:
            return 0.02 * self.material.density * self.reach()[0]
        peak = self.peak() if self.hounsfield is None else 2e-5 * self.hounsfield
        return abs(peak) * self.reach()[0]

    def _grazing_bins(self, views: UprightViews, scales: list[Real]) -> Array:
        """The rays that graze its outline, shrunk by each of `scales`."""
        scale = jnp.asarray(scales, self.center.dtype)[:, None]
        a, b, _ = self.outline()
        bins = views.grazing_bins(self.center, (scale * a, scale * b), self.angle)
        return bins.reshape(-1, len(views.sin))

    def crossed_by(self, rays: Rays, views: UprightViews) -> Crossing:
        """How the vertical plane through each view's one ray cuts its outline."""
        origin, direction = self._local(rays.origin), self._unrotated(*rays.direction)
        return Crossing.of(
            origin, direction, self.outline(), per_axis(self.center, 3, 0.0)[2], views
        )

    def completed(self) -> dict[str, Any]:
        name = type(self).__name__
        given = [filling for filling in FILLINGS if getattr(self, filling) is not None]
        if len(given) != 1:
            raise ValueError(
                f"{name} needs exactly one of attenuation, material and hounsfield; "
                f"got {' and '.join(given) or 'none'}."
            )
        if self.material is not None:
            return {"displaces": self.displaces is not False}
        if self.displaces:
            raise ValueError(f"{name}.displaces needs a material; {given[0]} is always added.")
        return {}

    def rebuilt(self, changes: dict[str, Any]) -> Self:
        filled = [filling for filling in FILLINGS if changes.get(filling) is not None]
        if any(getattr(self, filling) is None for filling in filled):
            changes = dict.fromkeys((*FILLINGS, "displaces")) | changes
        new = super().rebuilt(changes)
        return new.astype(self.center.dtype) if filled else new

    def peak(self) -> Scalar:
        """The `attenuation`, for work that knows of no energy."""
        if self.attenuation is None:
            raise ValueError(
                f"This {type(self).__name__}'s attenuation depends on the energy. Choose one, in "
                "keV, with diffho.at_energy(phantom, energy)."
            )
        return self.attenuation

    @property
    def is_energy_independent(self) -> bool:
        """Whether it has the same `attenuation` at every energy."""
        return self.attenuation is not None

    def get_reference_energy(self) -> Scalar | None:
        """The energy, in keV, at which `peak` holds, if the shape states one."""
        return None

    def decompose(self) -> list[MaterialTerm]:
        """The terms whose sum is its own material, before it displaces any other."""
        if self.material is not None:
            return [MaterialTerm(self, {self.material.name: self.material.density})]
        if self.hounsfield is not None:
            return [MaterialTerm(self, {"water": self.hounsfield / 1000})]
        return [MaterialTerm(self, {None: self.peak()})]

    def replace_peaks(self, peaks: Sequence[Scalar]) -> "AbstractShape":
        """An energy-independent copy, given the attenuation of each term of `decompose`."""
        (peak,) = peaks
        changes = dict.fromkeys((*FILLINGS, "displaces")) | {"attenuation": peak}
        return paths.replace(self, changes, validate=False)

    def shapes(self) -> tuple["AbstractShape", ...]:
        return (self,)

    def moved(self, shift: Float[Array, " axis"]) -> Self:
        pairs = zip(per_axis(self.center, 3, 0.0), per_axis(shift, 3, 0.0), strict=True)
        center = namespace(self, shift).asarray([a + b for a, b in pairs], self.center.dtype)
        return paths.replace(self, {"center": center}, validate=False)

    def _unrotated(self, x: Array, y: Array, z: Array) -> Vector:
        cos, sin = namespace(self.angle).cos(self.angle), namespace(self.angle).sin(self.angle)
        return x * cos + y * sin, y * cos - x * sin, z

    def _local(self, point: tuple[Real, ...]) -> Vector:
        center = per_axis(self.center, 3, 0.0)
        return self._unrotated(*(p - c for p, c in zip(point, center, strict=True)))

    def in_scanner(self, point: tuple[Real, ...]) -> Vector:
        """Where a point in the shape's own axes lies."""
        (x, y, z), (x0, y0, z0) = point, per_axis(self.center, 3, 0.0)
        cos, sin = namespace(self.angle).cos(self.angle), namespace(self.angle).sin(self.angle)
        return x0 + x * cos - y * sin, y0 + x * sin + y * cos, z0 + z

    def path_lengths(self, rays: Rays) -> PatchData:
        """Line integrals of the profile, in mm."""
        origin, direction = self._local(rays.origin), self._unrotated(*rays.direction)
        return self.local_path_lengths(origin, direction) * rays.length()

    def span(self, origin: Vector, direction: Vector) -> tuple[Array, Array]:
        """The range of t outside which origin + t·direction misses it. It may be empty."""
        return self.local_span(self._local(origin), self._unrotated(*direction))

    def local_span(self, origin: Vector, direction: Vector) -> tuple[Array, Array]:
        a, b, height = self.outline()
        return cut_span(origin, direction, (a, b), None if self.is_endless else (-height, height))

    @property
    def is_endless(self) -> bool:
        """Whether it is the same at every z."""
        return isinstance(height := self.outline()[2], float) and math.isinf(height)

    def profile_range(self) -> tuple[Real, Real]:
        return 0.0, 1.0

    def volume(self, slab: Real = np.inf) -> Real:
        """The profile's integral, in mm³, over the `slab` mm about z = 0."""
        height, level = self.outline()[2], per_axis(self.center, 3, 0.0)[2]
        ends = (jnp.clip(side * slab / 2 - level, -height, height) for side in (-1, 1))
        return self.local_volume(*ends)

    def local_volume(self, low: Real, high: Real) -> Real:
        a, b, _ = self.outline()
        line = (np.arange(VOLUME_POINTS, dtype=self.center.dtype) + 0.5) / VOLUME_POINTS
        x, y, z = a * (2 * line - 1), b * (2 * line - 1), low + (high - low) * line
        return (
            self.local_profile((x, y[:, None], z[:, None, None])).mean() * 4 * a * b * (high - low)
        )

    def as_body(self) -> "AbstractShape":
        """The same shape, with a profile of 1 wherever it holds tissue."""
        return self

    def profile(self, point: tuple[Real, ...]) -> Array:
        """The profile at (x, y, z), three arrays that broadcast."""
        return self.local_profile(self._local(point))


@final
class Sum(AbstractPhantom):
    """Shapes whose attenuations add, except that a material displaces the shapes around it."""

    parts: tuple[AbstractPhantom, ...] = component("the shapes", AbstractPhantom, many=True)

    def shapes(self) -> tuple[AbstractShape, ...]:
        return tuple(shape for part in self.parts for shape in part.shapes())
