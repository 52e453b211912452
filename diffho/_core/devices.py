"""Splitting work over devices, in one process or several."""

from collections.abc import Callable, Sequence
from typing import Literal

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, PyTree

from .arrays import T, is_traced

Devices = Sequence[jax.Device] | Literal["all"] | None

AXIS = "devices"
SPLIT, WHOLE = PartitionSpec(AXIS), PartitionSpec()


def mesh_of(devices: Devices) -> Mesh | None:
    """A line of the given devices, or None if the work stays on the default one."""
    if devices is None:
        return None
    chosen = jax.devices() if devices == "all" else devices
    if isinstance(chosen, str) or not np.ndim(chosen) or not len(chosen):
        raise ValueError(f"devices must be 'all' or a list of JAX devices; got {devices!r}.")
    return Mesh(np.array(chosen), (AXIS,))


def on_each(
    function: Callable[..., T],
    mesh: Mesh,
    inputs: PyTree[PartitionSpec],
    outputs: PyTree[PartitionSpec],
) -> Callable[..., T]:
    # Loops here start from constants, which the check on varying values would refuse.
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def place(tree: T, mesh: Mesh | None, spec: PartitionSpec = WHOLE) -> T:
    """Values that every process holds, laid out on the mesh."""
    if mesh is None:
        return tree
    sharding = NamedSharding(mesh, spec)

    def put(leaf: ArrayLike) -> Array:
        if is_traced(leaf) or not mesh.is_multi_process:
            return jax.device_put(leaf, sharding)
        return jax.make_array_from_callback(np.shape(leaf), sharding, np.asarray(leaf).__getitem__)

    return jax.tree.map(put, tree)
