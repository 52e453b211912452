"""What every reconstruction offers."""

import abc
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._core.arrays import Scalar, cast, on_host
from .._core.batching import batch_size, map_batches
from .._core.fields import component
from .._core.memory import require_memory
from .._core.parts import Part
from .._core.programs import compiled
from .._core.status import Fault, Status
from ..geometry import AbstractGeometry, Grid, Patch
from ..geometry.patches import PatchData
from ..geometry.sizes import DENSE_PROBED
from ..measurement import AbstractMeasurement, Layout, RayNoise, Scan
from ..measurement.decomposition import check_output, decomposed
from ..measurement.outputs import AbstractOutput
from ..observers.preconditioners import AbstractPreconditioner, Cholesky, Circulant
from .covariance import ImageCovariance

if TYPE_CHECKING:
    from ..study import Study

Image = Float[Array, "*image"]

# The mean variance of an arbitrary reconstruction is taken over this many scattered pixels.
PROBED_PIXELS = 16
# The arrays of its field's size that an iterative reconstruction holds at once.
FIELD_COPIES = 40

UNSOLVED = (
    "The reconstruction's solve did not converge. Raise reconstruction.strength, "
    "reconstruction.max_iterations or reconstruction.tolerance."
)


def require_solved(result: Array) -> Array:
    """An iterative operator's result, or an error if its NaN shows that a solve failed."""
    if (known := on_host(result)) is not None and np.isnan(known).any():
        raise ValueError(UNSOLVED)
    return result


class AbstractOperator(eqx.Module):
    """image = self(weights()·data), for the data on `patch` alone.

    The patch holds whole rows, and may reach past the detector's ends, where the data are zero.
    Only `__call__` must be written; the rest have general forms for an operator to improve on.
    """

    patch: Patch
    grid: Grid
    status: Status = eqx.field(default_factory=lambda: Status.of({}), kw_only=True)

    @abc.abstractmethod
    def __call__(self, data: PatchData) -> Image: ...

    def transpose(self, image: Image) -> PatchData:
        # Unlike `linear_transpose`, this also goes through loops and custom derivatives.
        return jax.vjp(self, jnp.zeros(self.patch.data_shape, image.dtype))[1](image)[0]

    def image_of(self, data: PatchData, patch: Patch) -> Image:
        """The image of unweighted data that are zero outside `patch`."""
        return self(self.weights() * self.patch.paste(data, patch))

    def weights(self) -> Float[Array, "#view #row #bin"]:
        return jnp.ones((1, 1, 1), self.patch.views.source.dtype)

    def mean_variance(self, noise: RayNoise) -> Scalar:
        """About the mean pixel variance that weighted data with this noise give."""
        size, dtype = self.grid.size, noise.variance.dtype
        pixels = np.random.default_rng(0).choice(size, min(size, PROBED_PIXELS), replace=False)

        def variance_at(pixel: Array) -> Scalar:
            impulse = jax.nn.one_hot(pixel, size, dtype=dtype).reshape(self.grid.shape)
            return noise.variance_of(self.transpose(impulse))

        batch = batch_size(len(pixels), noise.variance.size)
        return jnp.mean(map_batches(jax.vmap(variance_at), jnp.asarray(pixels), batch))

    def covariance_matrix(self, noise: RayNoise) -> Float[Array, "pixel pixel"] | None:
        """The pixels' exact covariance, if there is a faster way to it than column by column."""
        return None

    def accuracy(self) -> float:
        """The relative error of an iterative operator, which gives NaN where it cannot reach it."""
        return 0.0

    def status_of(self, *results: Array) -> Status:
        """`status`, and whether the solves behind these results of an iterative one converged."""
        if not self.accuracy():
            return self.status
        is_solved = ~jnp.stack([jnp.isnan(result).any() for result in results]).any()
        return self.status.with_another(Status.of({Fault.UNSOLVED: is_solved}))

    def gram(
        self, images: Float[Array, "count *image"], noise: Callable[[PatchData], PatchData]
    ) -> Float[Array, "count count"] | None:
        """qᵢ·noise(qⱼ) for q = transpose(image), if the images can share the work."""
        return None

    def is_worth_tabulating(self) -> bool:
        """Whether the covariance's matrix costs less than the products of a solve with it."""
        return False

    def preconditioner(self, covariance: ImageCovariance) -> AbstractPreconditioner:
        """For the covariance of all the views, of which this operator may hold only some."""
        if math.prod(covariance.shape) <= DENSE_PROBED:
            return Cholesky.of(covariance.matrix())
        return Circulant.of(covariance, covariance.shape, covariance.mean_variance().dtype)


class AbstractReconstruction(Part):
    """A linear map from data to the pixels of a grid. It computes in the dtype of its input."""

    # Whether it can do without the views of a helix that miss the grid.
    is_local: ClassVar[bool] = False
    # Whether its operator depends on the data's noise, and so differs between energy channels.
    reads_noise: ClassVar[bool] = False

    output: AbstractOutput | None = component(
        "one image made from several energy channels; left out, one image for each",
        AbstractOutput,
        default=None,
        kw_only=True,
    )

    @abc.abstractmethod
    def operator(self, scan: Scan, grid: Grid) -> AbstractOperator:
        """The part of the map that the views of `scan` contribute."""

    def row_margin(self) -> int:
        """Rows that it reads beyond a pixel's own."""
        return 0

    def samples_read(self, geometry: AbstractGeometry, layout: Layout) -> int:
        """The size of its operator's patch."""
        return math.prod(geometry.data_shape)

    def field_shape(self, layout: Layout) -> tuple[int, ...]:
        """That of the pixels that it solves for, or nothing if it computes the grid's alone."""
        return ()

    def sizes_its_field(self) -> bool:
        """Whether that shape follows from the study, and so is kept in its layout."""
        return False

    def field_needed(self, study: "Study") -> np.ndarray:
        """If so, the pixels along x, y and z, for a study with NumPy leaves."""
        return np.zeros(3)

    def with_fixed_field(self, study: "Study") -> tuple["AbstractReconstruction", Grid | None]:
        """One that solves for the pixels that it does in `study` whatever the ROI, and those."""
        return self, None

    def check(self, geometry: AbstractGeometry, grid: Grid) -> None:
        """Raise if it cannot map this scanner's data to this grid."""
        if grid.ndim != geometry.ndim:
            name = type(geometry).__name__
            raise ValueError(f"A {name} needs a {geometry.ndim}-D grid; got shape {grid.shape}.")

    def __call__(
        self,
        data: ArrayLike,
        geometry: AbstractGeometry,
        grid: Grid,
        *,
        measurement: AbstractMeasurement | None = None,
    ) -> Image:
        """The image of data indexed [view, (row,) bin].

        Data with a leading axis of energy channels need the `measurement` that made them.
        """

        def image_of(data: ArrayLike, channel: int | None) -> Image:
            data = self._checked(data, "data", geometry, grid)
            return _forward(self, data, geometry, grid, Layout.of_geometry(geometry))

        return self._of_channels(image_of, data, geometry, measurement)

    def _of_channels(
        self,
        image_of: Callable[[ArrayLike, int | None], Image],
        data: ArrayLike,
        geometry: AbstractGeometry,
        measurement: AbstractMeasurement | None,
    ) -> Image:
        if measurement is None and self.output is not None:
            raise ValueError(
                f"{type(self.output).__name__} needs the spectra that made the data. Pass them "
                "as measurement=study.measurement."
            )
        if measurement is None or not (measurement.channel_shape or self.output):
            return image_of(data, None)
        if self.output is not None:
            check_output(self.output, measurement, geometry)
        data = jnp.asarray(data, jnp.result_type(data, float))
        if data.shape != (expected := (measurement.num_channels, *geometry.data_shape)):
            raise ValueError(f"The data must have shape {expected}; got {data.shape}.")
        if self.output is None:
            return jnp.stack([image_of(one, channel) for channel, one in enumerate(data)])
        line_integrals = _line_integrals(self.output, measurement.for_water(), geometry, data)
        return image_of(line_integrals, None) + self.output.offset

    def transpose(self, image: ArrayLike, geometry: AbstractGeometry, grid: Grid) -> Array:
        """The exact transpose, from an image to data."""
        image = self._checked(image, "image", geometry, grid)
        return _transpose(self, image, geometry, grid, Layout.of_geometry(geometry))

    def _checked(
        self, given: ArrayLike, name: str, geometry: AbstractGeometry, grid: Grid
    ) -> Array:
        if not isinstance(grid, Grid):
            raise ValueError(f"grid must be a Grid, such as study.grid; got {type(grid).__name__}.")
        self.check(geometry, grid)
        array = jnp.asarray(given)
        array = array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)
        expected = geometry.data_shape if name == "data" else grid.shape
        if array.shape != expected:
            raise ValueError(f"The {name} must have shape {expected}; got {array.shape}.")
        require_memory(
            3 * (grid.size + math.prod(geometry.data_shape)) * array.dtype.itemsize,
            f"A grid of shape {grid.shape} with data of shape {geometry.data_shape}",
            "Use a smaller grid, or float32.",
        )
        return array


@compiled
def _line_integrals(
    output: AbstractOutput,
    measurement: AbstractMeasurement,
    geometry: AbstractGeometry,
    data: Array,
) -> Array:
    output, measurement, geometry = cast((output, measurement, geometry), data.dtype)
    patch = Patch.whole(geometry.views())
    found, _ = decomposed(data.reshape(-1, *patch.data_shape), measurement, output, patch)
    return found.reshape(geometry.data_shape)


def _whole(
    method: AbstractReconstruction,
    geometry: AbstractGeometry,
    grid: Grid,
    layout: Layout,
    like: Array,
) -> AbstractOperator:
    method, geometry, grid = cast((method, geometry, grid), like.dtype)
    return method.operator(Scan.bare(geometry, layout), grid)


@compiled
def _forward(
    method: AbstractReconstruction,
    data: Array,
    geometry: AbstractGeometry,
    grid: Grid,
    layout: Layout,
) -> Image:
    operator = _whole(method, geometry, grid, layout, data)
    return operator(operator.weights() * data.reshape(operator.patch.data_shape))


@compiled
def _transpose(
    method: AbstractReconstruction,
    image: Image,
    geometry: AbstractGeometry,
    grid: Grid,
    layout: Layout,
) -> Array:
    operator = _whole(method, geometry, grid, layout, image)
    return (operator.weights() * operator.transpose(image)).reshape(geometry.data_shape)
