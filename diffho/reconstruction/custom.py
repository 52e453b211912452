"""Any linear JAX function as a reconstruction."""

from collections.abc import Callable
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .._core.arrays import is_traced, to_device
from .._core.programs import compiled
from .._core.status import Fault, Status
from ..geometry import AbstractGeometry, Grid, Patch
from ..geometry.patches import PatchData
from ..measurement import Scan
from .base import AbstractOperator, AbstractReconstruction, Image

Function = Callable[..., Image]


@final
class LinearReconstruction(AbstractReconstruction):
    """`function(data, geometry, grid, **parameters)`, which must be linear in `data`.

    Each parameter is a design variable, at `reconstruction.parameters.NAME`. The transpose is
    derived. A study tries the function on random data, and refuses it if it is not linear.
    """

    function: Function = eqx.field(  # type: ignore[misc]
        static=True, metadata={"about": "from data to an image on the grid"}
    )
    parameters: dict[str, PyTree] = eqx.field(
        default_factory=dict, metadata={"about": "the function's keyword arguments"}
    )

    def completed(self) -> dict[str, object]:
        if not callable(self.function) or not isinstance(self.parameters, dict):
            raise ValueError("LinearReconstruction takes a function and a dict of its parameters.")

        def convert(value: PyTree) -> Array:
            return (
                value if eqx.is_inexact_array(value) else to_device(value, jnp.result_type(float))
            )

        parameters = jax.tree.map(convert, self.parameters, is_leaf=lambda x: isinstance(x, list))
        return {"parameters": parameters}

    def operator(self, scan: Scan, grid: Grid) -> "_Operator":
        if len(scan.views) != len(scan.all_views):
            raise ValueError("A LinearReconstruction cannot be split by views over devices.")
        status = Status.of({Fault.INVALID: _is_linear(self, scan.geometry, grid)})
        return _Operator(Patch.whole(scan.views), grid, self, scan.geometry, status=status)

    def _image(self, data: Array, geometry: AbstractGeometry, grid: Grid) -> Image:
        image = self.function(data.reshape(geometry.data_shape), geometry, grid, **self.parameters)
        if jnp.shape(image) != grid.shape:
            raise ValueError(
                f"reconstruction.function returned shape {jnp.shape(image)}, and the grid has "
                f"shape {grid.shape}."
            )
        return image.astype(data.dtype)

    def check(self, geometry: AbstractGeometry, grid: Grid) -> None:
        super().check(geometry, grid)
        linear = _is_linear(self, geometry, grid)
        if not is_traced(linear) and not linear:
            raise ValueError(
                "reconstruction.function is not linear in the data: f(a − 3b) is not "
                "f(a) − 3·f(b). Leave out offsets, clipping and anything that adapts to the data."
            )


@compiled
def _is_linear(
    reconstruction: LinearReconstruction, geometry: AbstractGeometry, grid: Grid
) -> Array:
    reconstruction, geometry, grid = jax.lax.stop_gradient((reconstruction, geometry, grid))
    dtype = geometry.angles.dtype

    def holds_at(size: Array) -> Array:
        a, b = size * jax.random.normal(jax.random.key(0), (2, *geometry.data_shape), dtype)
        images = jax.lax.map(
            lambda data: reconstruction._image(data, geometry, grid), jnp.stack([a, b, a - 3 * b])
        )
        error = abs(images[2] - images[0] + 3 * images[1]).max()
        return error <= jnp.finfo(dtype).eps ** 0.5 * abs(images).max()

    # Small data show an offset, and large data show clipping.
    return jnp.all(jax.lax.map(holds_at, jnp.array([1e-4, 1e4], dtype)))


@final
class _Operator(AbstractOperator):
    reconstruction: LinearReconstruction
    geometry: AbstractGeometry

    def __call__(self, data: PatchData) -> Image:
        return self.reconstruction._image(data, self.geometry, self.grid)
