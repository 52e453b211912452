"""Penalised weighted least squares with explicit matrices. It shares no code with the library."""

import itertools

import numpy as np
import scipy.sparse

from . import dense


def _tent(places, count):
    """The two samples round each place, with their weights; zero for those that do not exist."""
    first = np.floor(places).astype(int)
    for index in (first, first + 1):
        yield index.clip(0, count - 1), (1 - abs(places - index)) * (index >= 0) * (index < count)


def _frame(field):
    """Its pixels, pitch and first centre, each as (x, y, z)."""
    counts = np.r_[field.shape[::-1], 1][:3]
    pitch = np.r_[np.broadcast_to(field.pixel_size, len(field.shape)), 1][:3]
    return counts, pitch, np.r_[field.center, 0][:3] - (counts - 1) / 2 * pitch


def projection_matrix(geometry, field):
    """Joseph's method for a flat detector, with one ray a bin."""
    u, v = dense.detector(geometry)
    t = np.asarray(geometry.angles)[:, None, None, None]
    back = np.concatenate([np.sin(t), np.cos(t), 0 * t], -1)
    side = np.concatenate([np.cos(t), -np.sin(t), 0 * t], -1)
    rays = u[:, None, :, None] * side + v[:, :, None, None] * np.eye(3)[2]
    rays = rays - float(geometry.source_to_detector) * back
    sources = np.broadcast_to(float(geometry.source_to_isocenter) * back, rays.shape)
    counts, pitch, first = _frame(field)
    starts, steps = (sources.reshape(-1, 3) - first) / pitch, rays.reshape(-1, 3) / pitch
    lengths, entries = np.linalg.norm(rays, axis=-1).ravel(), []
    for main, other in ((0, 1), (1, 0)):
        (chosen,) = np.nonzero((abs(steps[:, 1]) > abs(steps[:, 0])) == main)
        start, step = starts[chosen].T[..., None], steps[chosen].T[..., None]
        slices = np.arange(counts[main])
        points = start + (slices - start[main]) / step[main] * step
        corners = itertools.product(
            _tent(points[other], counts[other]), _tent(points[2], counts[2])
        )
        for (across, share), (z, z_share) in corners:
            x, y = (slices, across) if main == 0 else (across, slices)
            values = share * z_share * lengths[chosen, None] / abs(step[main])
            columns = (z * counts[1] + y) * counts[0] + x
            rows = np.broadcast_to(chosen[:, None], values.shape)
            entries.append([part[values > 0] for part in (values, rows, columns)])
    values, rows, columns = map(np.concatenate, zip(*entries, strict=True))
    return scipy.sparse.csr_array((values, (rows, columns)), (len(lengths), counts.prod()))


def _interpolation(places, count):
    return np.maximum(1 - abs(np.subtract.outer(places, np.arange(count))), 0)


def penalty_matrix(strength, field):
    strength, shape = np.asarray(strength), field.shape
    each = strength[::-1] if strength.ndim in (1, len(shape) + 1) else [strength] * len(shape)
    numbers, total = np.arange(np.prod(shape)).reshape(shape), 0
    identity = scipy.sparse.eye_array(numbers.size, format="csr")
    for axis, values in enumerate(each):
        for k, knots in enumerate(np.shape(values)):
            weights = _interpolation(np.linspace(0, knots - 1, shape[k]), knots)
            values = np.moveaxis(np.tensordot(weights, values, (1, k)), 0, k)
        values = np.broadcast_to(values, shape).ravel()
        j, k = (np.delete(numbers, end, axis).ravel() for end in (-1, 0))
        differences = identity[j] - identity[k]
        total += differences.T @ (differences * ((values[j] + values[k]) / 2)[:, None])
    return total


def image_matrix(geometry, field, strength, weights):
    """From the data to the field's pixels."""
    projection = projection_matrix(geometry, field)
    weighted = (projection * np.ravel(weights)[:, None]).T
    hessian = weighted @ projection + penalty_matrix(strength, field)
    return np.linalg.solve(hessian.toarray(), weighted.toarray())


def _reading_matrix(study, field):
    counts, pitch, first = _frame(field)
    x, y, z = (np.stack(dense.pixel_centres(study)) - first[:, None]) / pitch[:, None]
    thickness = float(study.roi.slice_thickness or 0) / pitch[2]
    levels = z[:, None] + thickness * (np.arange(2000) - 999.5) / 2000
    x, y = _interpolation(x, counts[0]), _interpolation(y, counts[1])
    z = _interpolation(levels, counts[2]).mean(axis=1)
    return np.einsum("pz,py,px->pzyx", z, y, x).reshape(len(x), -1)


def statistics(study, field=None, sources=None):
    """The ROI's mean image without the signal, the difference, its covariance, and the data's SNR².

    `sources` has a column for each independent pattern of extra noise in the data.
    """
    task, geometry, measurement = study.task, study.geometry, study.measurement
    field = field or study.reconstruction.field
    under = dense.project(task.background, geometry).ravel()
    signal = dense.project(task.signal, geometry, task.position).ravel()

    def variance_of(integrals):
        if hasattr(measurement, "alpha"):
            return float(measurement.alpha) * under + float(measurement.beta)
        current = np.ones(1) if measurement.tube_current is None else measurement.tube_current
        shares = np.repeat(np.asarray(current / current.mean()), under.size // len(current))
        return (np.exp(integrals) + 1) * under.size / float(measurement.photons) / shares

    variance = (variance_of(under) + variance_of(under + signal)) / 2
    strength, weights = study.reconstruction.strength, 1 / variance_of(under)
    matrix = _reading_matrix(study, field) @ image_matrix(geometry, field, strength, weights)
    sources = np.zeros((under.size, 1)) if sources is None else sources
    covariance = (matrix * variance) @ matrix.T + (matrix @ sources) @ (matrix @ sources).T
    covariance += 1e-10 * np.mean(np.diag(covariance)) * np.eye(len(covariance))
    shared = sources.T @ (signal / variance)
    among = np.eye(len(shared)) + sources.T @ (sources / variance[:, None])
    in_data = signal @ (signal / variance) - shared @ np.linalg.solve(among, shared)
    return matrix @ under, matrix @ signal, covariance, in_data
