"""Small scanners on every kind of orbit, and their rays by other formulas than the library's."""

import functools

import numpy as np
from scipy.spatial.transform import Rotation

import diffho as dh

from . import dense

ROW = {"num_bins": 41, "bin_size": 1.5, "offset": 0.3}
PANEL = ROW | {"num_rows": 31, "row_size": 1.7, "row_offset": -0.4}
STRIP = ROW | {"num_rows": 8, "row_size": 1.8, "row_offset": 0.2}
ANGLES = 0.2 + 2 * np.pi * np.arange(7) / 7
ARC = np.deg2rad(np.linspace(-20, 24, 7))
TURNS = 0.1 + 2 * np.pi * np.arange(100) / 20
BODY = dh.Ellipsoid((11.0, 9.0, 10.0), attenuation=0.03, center=(0.5, -0.4, 0.3), angle=0.3)
SPOT = dh.Gaussian((1.6, 2.0, 1.4), attenuation=0.1, center=(0.05, -0.1, 0.02))


def vectors(geometry):
    """Sources, detector centres, bin steps and row steps of a flat detector, as [4, view, 3]."""
    if isinstance(geometry, dh.Orbit):
        steps = geometry.row_steps
        steps = np.tile([0.0, 0.0, 1.0], (geometry.num_views, 1)) if steps is None else steps
        return np.array([geometry.sources, geometry.detector_centers, geometry.bin_steps, steps])

    def value(name, default=0.0):
        found = getattr(geometry, name, None)
        return np.broadcast_to(default if found is None else found, geometry.num_views)[:, None]

    t = value("angles")
    turn = Rotation.from_euler("ZX", np.c_[-t, value("tilt")]).as_matrix()
    is_still = getattr(geometry, "detector", "") == "stationary"
    across, toward, up = np.broadcast_to(np.eye(3) if is_still else turn, turn.shape).T.swapaxes(
        1, 2
    )
    travel = value("table_feed") * (t - (t.min() + t.max()) / 2) / (2 * np.pi)
    table = (value("table_position") + travel) * (0, 0, 1)
    radius = value("source_to_isocenter", 1.0)
    u, v = value("bin_size") * across, value("row_size", geometry.bin_size) * up
    center = (radius - value("source_to_detector", 1.0)) * toward
    center += value("offset") * u + value("row_offset") * v
    return np.array([radius * turn[:, :, 1] + table, center + table, u, v])


def orbit_of(vectors, like, **fields):
    rows = like.detector_shape[0] if like.ndim == 3 else None
    sizes = {"num_bins": like.num_bins, "num_rows": rows, "subsamples": like.subsamples}
    return dh.Orbit(*vectors[: like.ndim + 1], **sizes | fields)


def line_integrals(phantom, geometry):
    """Along one ray to each bin of a flat detector."""
    source, center, u, v = vectors(geometry)[:, :, None, None]
    rows, bins = (np.arange(n) - (n - 1) / 2 for n in geometry.detector_shape)
    ends = center + rows[:, None, None] * v + bins[:, None] * u
    ray = np.broadcast_to(source, ends.shape) if geometry.is_parallel else ends - source
    unit = ray / np.linalg.norm(ray, axis=-1, keepdims=True)
    total = sum(dense._shape_integrals(s, (0, 0), ends, unit) for s in phantom.shapes())
    return total.reshape(geometry.data_shape)


def _shaken(geometry, **fields):
    """Skewed, slanted and uneven, with the bins of every other view reversed."""
    given = vectors(geometry)
    noise = np.random.default_rng(0).normal(size=given.shape) * (1, 1, geometry.ndim == 3)
    given += (
        noise
        * np.linalg.norm(given, axis=-1, keepdims=True)
        * np.c_[[0.03, 0.01, 0.1, 0.1]][..., None]
    )
    given[2, ::2] *= -1
    if geometry.ndim == 3:
        given[:, -1] = Rotation.from_rotvec([1.2, 0.4, 0.1]).apply(given[:, -1])
    return orbit_of(given, geometry, **fields)


@functools.cache
def scanners():
    cone, fan = dh.ConeBeam(150, 270, angles=ANGLES, **PANEL), dh.FanBeam(150, 270, 7, **ROW)
    helix = dh.ConeBeam(150, 270, angles=TURNS, table_feed=7.3, **STRIP)
    slab = dh.ParallelBeam(angles=ANGLES / 2, **PANEL)
    return {
        "helix": helix,
        "arc helix": helix.replace({"detector": "arc", "table_feed": -7.3}),
        "stationary fan": dh.FanBeam(150, 170, angles=ARC, detector="stationary", **ROW),
        "stationary cone": dh.ConeBeam(150, 170, angles=ARC, detector="stationary", **PANEL),
        "tilted": cone.replace({"tilt": 0.5 * np.sin(2 * ANGLES)}),
        "parallel": dh.ParallelBeam(angles=ANGLES / 2, **ROW),
        "parallel with rows": slab,
        "orbit": _shaken(cone),
        "orbit in a plane": _shaken(fan),
        "parallel orbit": _shaken(slab, parallel=True),
    }


def rolled():
    """What RTK can hold and no gantry makes: each view is moved rigidly, and one is mirrored."""
    scanner, rng = scanners()["tilted"], np.random.default_rng(1)
    given = vectors(scanner)
    given[:2] += rng.uniform(-4, 4, given[:2].shape)
    turns = Rotation.from_rotvec(rng.normal(0, 0.4, (scanner.num_views, 3)))
    given[2, 3] *= -1
    return orbit_of(np.array([turns.apply(part) for part in given]), scanner)


def _mixed(data, geometry, grid):
    weights = np.random.default_rng(0).normal(size=(grid.size, data.size)).astype(data.dtype)
    return (weights @ data.ravel()).reshape(grid.shape)


# Each pixel is a fixed mixture of all the data, which is quick to compile on any orbit.
MIXTURES = dh.LinearReconstruction(_mixed)


@functools.cache
def study_on(name):
    """With the analytic algorithm that suits the orbit, if there is one."""
    geometry = scanners()[name].replace({"subsamples": 1})
    ndim, window = geometry.ndim, dh.Hann(0.91)
    if "helix" in name:
        method = dh.HelicalFBP(window)
    elif name == "tilted" or "orbit" in name:
        method = MIXTURES
    else:
        method = dh.FDK(window) if ndim == 3 else dh.FBP(window)
    return dh.Study(
        geometry=geometry,
        measurement=dh.QuantumNoise(3e8),
        task=dh.Task(BODY, SPOT, position=(2.4, -1.9, 1.4)[:ndim]),
        reconstruction=method,
        roi=dh.ROI((4, 3, 3)[:ndim], pixel_size=(1.2, 1.3, 1.1)[:ndim], offset=0.2),
    )
