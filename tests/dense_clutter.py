"""Clutter in dense NumPy, with no grid: its autocovariance integrated along each pair of rays."""

import itertools

import numpy as np
from scipy import spatial, special

from . import dense


def autocovariance(clutter, ndim, distances):
    """The radial Fourier transform of the spectrum, scaled to std² at zero."""
    longest, shortest = float(clutter.longest), float(clutter.shortest)
    f = (np.arange(2000) + 0.5) / 2000 * 2 / shortest
    power = (1 + (f * longest) ** 2) ** (-float(clutter.exponent) / 2) * f ** (ndim - 1)
    power *= np.exp(-((np.pi * f * shortest) ** 2) / (2 * np.log(2)))
    cycles = np.outer(distances, f)
    waves = special.j0(2 * np.pi * cycles) if ndim == 2 else np.sinc(2 * cycles)
    return float(clutter.std) ** 2 * waves @ power / power.sum()


def _rays(geometry):
    """Sources and unit directions on a flat detector, as [subsample, bin of the scan, 3]."""
    u, v = dense.detector(geometry)
    t = np.asarray(geometry.angles)[:, None, None, None]
    back = np.concatenate([np.sin(t), np.cos(t), 0 * t], -1)
    side = np.concatenate([np.cos(t), -np.sin(t), 0 * t], -1)
    parts = (np.arange(geometry.subsamples) + 0.5) / geometry.subsamples - 0.5
    row_parts = parts * float(geometry.row_size) if geometry.ndim == 3 else [0]
    rays = np.stack(
        [
            (u + du)[:, None, :, None] * side
            + (v + dv)[:, :, None, None] * np.eye(3)[2]
            - float(geometry.source_to_detector) * back
            for du, dv in itertools.product(parts * float(geometry.bin_size), row_parts)
        ]
    )
    sources = np.broadcast_to(float(geometry.source_to_isocenter) * back, rays.shape)
    rays /= np.linalg.norm(rays, axis=-1, keepdims=True)
    return sources.reshape(len(rays), -1, 3), rays.reshape(len(rays), -1, 3)


def _chords(shape, sources, directions):
    """The middle and half the length of each ray's part inside an ellipse or ellipsoid."""
    cos, sin = np.cos(shape.angle), np.sin(shape.angle)
    to_local = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]) / np.r_[shape.radii, np.inf][:3]
    o, d = (sources - np.r_[shape.center, 0][:3]) @ to_local, directions @ to_local
    a, b = (d * d).sum(-1), (o * d).sum(-1)
    half = np.sqrt(np.maximum(b * b - a * ((o * o).sum(-1) - 1), 0)) / a
    return sources - (b / a)[..., None] * directions, half


def data_covariance(study, nodes=16):
    """The clutter's part of K, by Gauss's rule on each chord."""
    clutter = study.task.clutter
    region = study.task.background if clutter.within is None else clutter.within
    sources, directions = _rays(study.geometry)
    middles, half = _chords(region, sources, directions)
    hit = np.flatnonzero(half.any(axis=0))
    places, weights = np.polynomial.legendre.leggauss(nodes)
    points = (
        middles[:, hit, None] + (half[:, hit, None] * places)[..., None] * directions[:, hit, None]
    )
    points = points.swapaxes(0, 1).reshape(len(hit), -1, 3)
    weights = (half[:, hit, None] * weights).swapaxes(0, 1).reshape(len(hit), -1) / len(half)
    distances = np.linspace(0, 4 * half.max(), 2000)
    table = autocovariance(clutter, study.geometry.ndim, distances)
    matrix = np.zeros((half.shape[1],) * 2)
    for i, ray in enumerate(hit):
        apart = spatial.distance.cdist(points[i], points[i:].reshape(-1, 3))
        along = (weights[i] @ np.interp(apart, distances, table)).reshape(weights[i:].shape)
        matrix[ray, hit[i:]] = matrix[hit[i:], ray] = (along * weights[i:]).sum(1)
    return matrix


def statistics(study, in_clutter):
    """The image difference and covariance, and the data's SNR², for `QuantumNoise`."""
    task, geometry = study.task, study.geometry
    under = dense.project(task.background, geometry).ravel()
    signal = dense.project(task.signal, geometry, task.position).ravel()
    per_photon = (np.exp(under + signal) + np.exp(under)) / 2 + 1
    noise = in_clutter + np.diag(per_photon * under.size / float(study.measurement.photons))
    matrix = dense.reconstruction_matrix(study)
    return matrix @ signal, matrix @ noise @ matrix.T, signal @ np.linalg.solve(noise, signal)
