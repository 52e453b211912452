"""The part that a study holds: its settings, its checks, and its call on data."""

from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ..._core.arrays import cast, on_host, one_or_nan
from ..._core.devices import AXIS
from ..._core.fields import component, count, quantity, setting
from ..._core.memory import require_memory
from ..._core.programs import Duration, compiled
from ..._core.status import Fault, Status
from ...geometry import AbstractGeometry, Grid, Patch
from ...geometry.patches import PatchData
from ...measurement import AbstractMeasurement, Layout, Scan
from ..base import FIELD_COPIES, AbstractReconstruction, Image, require_solved
from .body import Box, body_box
from .coverage import PerFace, are_missing_rays_empty, find_reached_faces, fit_outer_layers
from .field import Field, holds, pixels_needed
from .normal_equations import Hessian, NormalEquations
from .operator import PenalisedOperator
from .penalty import Penalty, has_axes
from .projection import Projection

if TYPE_CHECKING:
    from ...study import Study

# Errors much above the white floor's square root would pass for signal where there is no noise.
DEFAULT_TOLERANCE = {"float64": 1e-7, "float32": 1e-5}
# A field reaches half a pixel past its outermost centres.
EDGE = 0.5
# The arrays of the data's size that a solve holds at once.
DATA_COPIES = 6


@final
class PWLS(AbstractReconstruction):
    """The x that minimises ½(g − Px)ᵀW(g − Px) + ½·Σ strength·(xⱼ − xₖ)².

    x holds the pixels of `field`, P is the voxel projector with one ray a bin, and the sum is over
    each pair of neighbours along an axis, once. In a study, W is the inverse variance of the
    background's data, and `field` defaults to the ROI's lattice, over the whole background.

    `strength` is one number, or one for each of x, y[, z]. It may also be a map, as [(z,) y, x]
    or [axis, (z,) y, x], whose knots are spread evenly from the field's first pixel to its last.
    With an `output`, the penalty still takes x in 1/mm: that of a material is at 70 keV.
    """

    reads_noise: ClassVar[bool] = True

    strength: Float[Array, "*#knots"] = quantity(
        "of the penalty: one number, one for each of x, y[, z], or a map",
        "mm²",
        "non-negative",
        shapes=((), (2,), (3,), (None,) * 2, (None,) * 3, (None,) * 4),
        default=1e6,
    )
    field: Grid | None = component("the pixels that are solved for", Grid, default=None)
    tolerance: float | None = setting(
        "relative error allowed in each solve", maximum=0.1, default=None, kw_only=True
    )
    max_iterations: int = count("most steps in each solve", 1_000_000, default=5000, kw_only=True)

    def completed(self) -> dict[str, Any]:
        if self.field is not None and self.field.slice_thickness is not None:
            raise ValueError("PWLS.field takes no slice_thickness; give that to the roi.")
        return {}

    def check(self, geometry: AbstractGeometry, grid: Grid) -> None:
        super().check(geometry, grid)
        ndim, shape = geometry.ndim, self.strength.shape
        if len(shape) not in (0, ndim) and not (has_axes(shape, ndim) and shape[0] == ndim):
            raise ValueError(
                f"In {ndim}-D, reconstruction.strength must be one number, {ndim} numbers, a "
                f"{ndim}-D map or a stack of {ndim} such maps; got shape {shape}."
            )
        if self.field is not None and self.field.ndim != ndim:
            raise ValueError(f"reconstruction.field must be {ndim}-D; got {self.field.shape}.")
        known = None if self.field is None else on_host((self.field, grid))
        if known is not None and not _holds_middle(*known):
            raise ValueError("The middle of the roi lies outside reconstruction.field.")

    def sizes_its_field(self) -> bool:
        return self.field is None

    def field_needed(self, study: "Study") -> np.ndarray:
        if self.field is not None:
            return super().field_needed(study)
        body = body_box(study.task.background, study.geometry.views(), study.geometry.ndim)
        return np.r_[pixels_needed(body, study.grid), 0][:3]

    def field_shape(self, layout: Layout) -> tuple[int, ...]:
        return layout.field if self.field is None else self.field.shape

    def with_fixed_field(self, study: "Study") -> tuple["PWLS", Grid]:
        if self.field is not None:
            return self, self.field
        geometry, task, roi = jax.device_get((study.geometry, study.task, study.grid))
        field = Field.least(body_box(task.background, geometry.views(), geometry.ndim), roi)
        return self.replace({"field": field}), field

    def operator(self, scan: Scan, grid: Grid) -> PenalisedOperator:
        background, patch = scan.classes.background, Patch.whole(scan.views)
        body = jax.lax.stop_gradient(body_box(background, scan.all_views, grid.ndim))
        if self.field is not None:
            field = Field.given(self.field, grid)
            covers = holds(self.field, body, EDGE) & _holds_middle(self.field, grid)
            sound = {Fault.FIELD_TOO_SMALL: covers}
        elif scan.layout.field:
            field = Field.round(body, grid, scan.layout.field)
            sound = {Fault.OUTGREW_LAYOUT: field.fits()}
        else:
            raise ValueError("Build a PWLS study from concrete values, or give PWLS a field.")
        weights = 1 / scan.background_variance(patch)
        sound[Fault.BAD_VARIANCE] = jnp.all((weights > 0) & jnp.isfinite(weights))
        if is_split := len(scan.views) != len(scan.all_views):
            # The last device is filled up with copies of the last view.
            place = jax.lax.axis_index(AXIS) * len(weights) + jnp.arange(len(weights))
            weights *= (place < len(scan.all_views))[:, None, None]
        equations = self._equations(patch, field, weights, is_split)
        return PenalisedOperator(patch, grid, equations, status=Status.of(sound))

    def _equations(
        self, patch: Patch, field: Field, weights: PatchData, is_split: bool = False
    ) -> NormalEquations:
        require_memory(
            (FIELD_COPIES * field.grid.size + DATA_COPIES * weights.size) * weights.dtype.itemsize,
            f"PWLS on a field of shape {field.grid.shape}",
            "Give it a field of larger pixels, or use float32.",
        )
        unit = 1.0 if self.output is None else self.output.attenuation_per_unit()
        penalty = Penalty.of((self.strength * unit**2).astype(self.strength.dtype), field)
        hessian = Hessian(Projection(patch, field.grid), weights, penalty, field, is_split)
        tolerance = self.tolerance or DEFAULT_TOLERANCE[weights.dtype.name]
        return NormalEquations.of(hessian, tolerance, self.max_iterations)

    def __call__(
        self,
        data: ArrayLike,
        geometry: AbstractGeometry,
        grid: Grid,
        *,
        weights: ArrayLike = 1.0,
        measurement: AbstractMeasurement | None = None,
    ) -> Image:
        """The image of data indexed [view, (row,) bin]. Without a `field`, `grid` is the field.

        `weights` is W, one over each datum's variance, in any shape that broadcasts to the data's.
        With an `output`, those are the decomposed data.
        """

        def image_of(data: ArrayLike, channel: int | None) -> Image:
            is_stack = channel is not None and np.ndim(weights) > len(geometry.data_shape)
            own = jnp.asarray(weights)[channel] if is_stack else weights
            return self.solve(data, geometry, grid, weights=own)[0]

        return self._of_channels(image_of, data, geometry, measurement)

    def solve(
        self,
        data: ArrayLike,
        geometry: AbstractGeometry,
        grid: Grid,
        *,
        weights: ArrayLike = 1.0,
    ) -> tuple[Image, Int[Array, ""]]:
        """The image, and the number of steps that it took."""
        data = self._checked(data, "data", geometry, grid)
        if (known := on_host(data)) is not None and not np.isfinite(known).all():
            raise ValueError("The data must be finite. Give a bad ray any value, and no weight.")
        weights = _checked_weights(weights, geometry, data)
        solution = _image(self, data, geometry, grid, weights)
        return require_solved(self._require_coverage(solution, data)), solution.steps

    def _require_coverage(self, solution: "_Solution", data: Array) -> Image:
        """The image. If the body extends beyond the field, an error, or NaN under a trace."""
        name = "grid" if self.field is None else "field"
        message = (
            f"The {name} does not cover the body: {{}}. Give PWLS a field that covers all of the "
            "body that the rays cross; the grid may then be any part."
        )
        flags = on_host((solution.has_empty_misses, solution.reached_faces))
        if flags is not None and not flags[0]:
            raise ValueError(message.format("rays that miss it are attenuated too"))
        if flags is not None and not flags[1].any():
            return solution.image
        layers = _fit_outer_layers(*jax.lax.stop_gradient((solution, data)))
        if (concrete := on_host(layers)) is None:
            return solution.image * one_or_nan(~layers.any(), data)
        if concrete.any():
            axis = "zyx"[-solution.field_image.ndim :][concrete.argmax() // 2]
            raise ValueError(message.format(f"the data show attenuation beyond it along {axis}"))
        return solution.image

    def transpose(
        self,
        image: ArrayLike,
        geometry: AbstractGeometry,
        grid: Grid,
        *,
        weights: ArrayLike = 1.0,
    ) -> Array:
        image = self._checked(image, "image", geometry, grid)
        weights = _checked_weights(weights, geometry, image)
        return require_solved(_transpose(self, image, geometry, grid, weights))


def _holds_middle(field: Grid, roi: Grid) -> Bool[Array, ""]:
    return holds(field, Box(roi.center, roi.center), 0.0)


def _checked_weights(weights: ArrayLike, geometry: AbstractGeometry, like: Array) -> Array:
    array, shape = jnp.asarray(weights, like.dtype), geometry.data_shape
    sizes = zip(array.shape[::-1], shape[::-1], strict=False)
    if array.ndim > len(shape) or any(size not in (1, whole) for size, whole in sizes):
        raise ValueError(f"weights must broadcast to the data's shape {shape}; got {array.shape}.")
    if (known := on_host(array)) is not None and not (
        known.min() >= 0 and 0 < known.max() < np.inf
    ):
        raise ValueError("weights must be finite and non-negative, and not all zero.")
    return array


def _on_data(
    method: PWLS, geometry: AbstractGeometry, grid: Grid, weights: Array
) -> PenalisedOperator:
    method, geometry, grid = cast((method, geometry, grid), weights.dtype)
    patch = Patch.whole(geometry.views())
    weights = jnp.broadcast_to(weights, geometry.data_shape).reshape(patch.data_shape)
    field = Field.itself(grid) if method.field is None else Field.given(method.field, grid)
    # Traced values have had no other check.
    weights *= one_or_nan((weights.min() >= 0) & (method.strength.min() >= 0), weights)
    return PenalisedOperator(patch, grid, method._equations(patch, field, weights))


def _long(*_: object, **__: object) -> Duration:
    return "long"


class _Solution(NamedTuple):
    """The image on the grid, and what the tests of the field's coverage need."""

    image: Image
    steps: Int[Array, ""]
    has_empty_misses: Bool[Array, ""]
    reached_faces: PerFace
    field_image: Image
    hessian: Hessian


def _image_of(
    method: PWLS, data: Array, geometry: AbstractGeometry, grid: Grid, weights: Array
) -> _Solution:
    equations = _on_data(method, geometry, grid, weights).equations
    hessian, data = equations.hessian, data.reshape(equations.hessian.weights.shape)
    images, steps = equations.solve_and_count(hessian.spread((hessian.weights * data)[None]))
    field_image, data, frozen = jax.lax.stop_gradient((images[0], data, hessian))
    has_empty_misses = are_missing_rays_empty(data, frozen)
    reached_faces = find_reached_faces(field_image, data, frozen)
    image = hessian.field.read(images)[0] * one_or_nan(has_empty_misses, data)
    return _Solution(image, steps, has_empty_misses, reached_faces, field_image, frozen)


@compiled
def _fit_outer_layers(solution: _Solution, data: Array) -> Float[Array, " face"]:
    data = data.reshape(solution.hessian.weights.shape)
    return fit_outer_layers(solution.field_image, data, solution.hessian)


def _transpose_of(
    method: PWLS, image: Image, geometry: AbstractGeometry, grid: Grid, weights: Array
) -> Array:
    operator = _on_data(method, geometry, grid, weights)
    return (operator.weights() * operator.transpose(image)).reshape(geometry.data_shape)


_image, _transpose = compiled(_image_of, _long), compiled(_transpose_of, _long)
