"""A plain, dense NumPy version of the conventions, which shares no code with the library."""

import numpy as np


def _get(geometry, name, default):
    value = getattr(geometry, name, None)
    return np.asarray(default if value is None else value)


def detector(geometry):
    """Bin and row centres in mm, as [view, bin] and [view, row]."""
    centres = []
    for count, size, offset in (
        (geometry.num_bins, geometry.bin_size, geometry.offset),
        (
            _get(geometry, "num_rows", 1),
            _get(geometry, "row_size", 1),
            _get(geometry, "row_offset", 0),
        ),
    ):
        shift = np.broadcast_to(offset, geometry.num_views)[:, None]
        centres.append((np.arange(count) - (count - 1) / 2 + shift) * float(size))
    return centres


def _shape_integrals(shape, shift, source, unit):
    """For ellipses, ellipsoids and Gaussians, from the quadratic along each ray."""
    is_gaussian = hasattr(shape, "fwhm")
    sizes = (
        np.asarray(shape.fwhm) / np.sqrt(8 * np.log(2)) if is_gaussian else np.asarray(shape.radii)
    )
    sizes = np.full(3, sizes) if sizes.ndim == 0 else np.r_[sizes, np.inf][:3]
    cos, sin = np.cos(shape.angle), np.sin(shape.angle)
    to_local = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]) / sizes
    o = (source - np.r_[shape.center, 0][:3] - np.r_[shift, 0][:3]) @ to_local
    d = unit @ to_local
    a = (d * d).sum(-1)
    missed = ((o - d * ((o * d).sum(-1) / a)[..., None]) ** 2).sum(-1)
    if is_gaussian:
        return float(shape.attenuation) * np.sqrt(2 * np.pi / a) * np.exp(-missed / 2)
    return float(shape.attenuation) * 2 * np.sqrt(np.maximum(1 - missed, 0) / a)


def project(phantom, geometry, shift=(0, 0)):
    u, v = detector(geometry)
    total = np.zeros((geometry.num_views, v.shape[1], u.shape[1]))
    if phantom is None:
        return total
    t = np.asarray(geometry.angles)[:, None, None, None]
    sid, sdd = float(geometry.source_to_isocenter), float(geometry.source_to_detector)
    back = np.concatenate([np.sin(t), np.cos(t), 0 * t], -1)
    side = np.concatenate([np.cos(t), -np.sin(t), 0 * t], -1)
    parts = (np.arange(geometry.subsamples) + 0.5) / geometry.subsamples - 0.5
    row_parts = parts * float(geometry.row_size) if geometry.ndim == 3 else [0]
    for du in parts * float(geometry.bin_size):
        for dv in row_parts:
            slope = (u + du)[:, None, :, None] / sdd
            across, ahead = (
                (np.sin(slope), np.cos(slope)) if geometry.detector == "arc" else (slope, 1)
            )
            ray = across * side - ahead * back + (v + dv)[:, :, None, None] / sdd * np.eye(3)[2]
            unit = ray / np.linalg.norm(ray, axis=-1, keepdims=True)
            total += sum(_shape_integrals(s, shift, sid * back, unit) for s in phantom.shapes())
    return total / (len(parts) * len(row_parts))


def pixel_centres(study):
    """(x, y, z) of each pixel, in array order."""
    roi, ndim = study.roi, study.geometry.ndim
    steps = np.broadcast_to(roi.pixel_size, ndim)
    if hasattr(roi, "shape"):
        axes = [
            roi.center[i] + (np.arange(n) - (n - 1) / 2) * steps[i]
            for i, n in enumerate(roi.shape[::-1])
        ]
    else:
        axes = [
            study.task.position[i]
            + (np.arange(n) - np.ceil(n / 2) + 0.5 + roi.offset[i]) * steps[i]
            for i, n in enumerate(np.broadcast_to(roi.size, ndim))
        ]
    z, y, x = np.meshgrid(*([[0.0]] + axes[::-1])[-3:], indexing="ij")
    return x.ravel(), y.ravel(), z.ravel()


def reconstruction_matrix(study):
    """For evenly spaced views and a Hann window or none."""
    geometry = study.geometry
    bins, pitch = geometry.num_bins, float(geometry.bin_size)
    sid, sdd = float(geometry.source_to_isocenter), float(geometry.source_to_detector)
    period = 2 ** int(np.ceil(np.log2(2 * bins)))
    lag = np.minimum(np.arange(period), period - np.arange(period))
    ram_lak = np.where(lag % 2, -1 / (np.pi * np.maximum(lag, 1) * pitch) ** 2, 0)
    ram_lak[0] = 1 / (4 * pitch**2)
    f = 2 * lag / period / float(getattr(study.reconstruction.filter, "cutoff", np.inf))
    kernel = np.fft.ifft(np.fft.fft(ram_lak) * np.where(f < 1, (1 + np.cos(np.pi * f)) / 2, 0)).real
    apart = np.subtract.outer(np.arange(bins), np.arange(bins))
    filtering = kernel[apart] * pitch
    arc = geometry.detector == "arc"
    if arc:
        filtering /= np.sinc(apart * pitch / sdd / np.pi) ** 2
    x, y, z = pixel_centres(study)
    blocks = []
    for t, u, v in zip(np.asarray(geometry.angles), *detector(geometry), strict=True):
        across, depth = x * np.cos(t) - y * np.sin(t), sid - x * np.sin(t) - y * np.cos(t)
        distance = np.hypot(across, depth) if arc else depth
        place = sdd * (np.arctan2(across, depth) if arc else across / depth)
        along = np.maximum(1 - abs(place[:, None] - u) / pitch, 0) @ filtering
        up = np.maximum(
            1 - abs((sdd * z / distance)[:, None] - v) / _get(geometry, "row_size", 1), 0
        )
        if arc:
            cosine = np.cos(u / sdd) * sdd / np.hypot(sdd, v[:, None])
        else:
            cosine = sdd / np.sqrt(sdd**2 + u**2 + v[:, None] ** 2)
        weight = np.pi / geometry.num_views * sid * sdd / distance**2
        blocks.append(weight[:, None, None] * up[:, :, None] * along[:, None, :] * cosine)
    return np.stack(blocks, axis=1).reshape(len(x), -1)


def statistics(study):
    """The image difference and covariance, and the data's SNR²."""
    task, geometry, measurement = study.task, study.geometry, study.measurement
    under = project(task.background, geometry).ravel()
    first, second = (
        project(p, geometry, task.position).ravel() for p in (task.signal, task.alternative)
    )
    if hasattr(measurement, "alpha"):
        variance = float(measurement.alpha) * under + float(measurement.beta)
    else:
        transmitted = (np.exp(under + first) + np.exp(under + second)) / 2
        variance = (
            (transmitted + measurement.blank_scan_noise) * under.size / float(measurement.photons)
        )
    matrix = reconstruction_matrix(study)
    read = matrix.any(axis=0)
    scaled = matrix[:, read] * np.sqrt(variance[read])
    covariance = scaled @ scaled.T
    covariance += 1e-10 * np.mean(np.diag(covariance)) * np.eye(len(covariance))
    return matrix @ (first - second), covariance, np.sum((first - second) ** 2 / variance)


def figures(study):
    """The efficiency and the image's SNR."""
    difference, covariance, data_snr_squared = statistics(study)
    snr_squared = difference @ np.linalg.solve(covariance, difference)
    return snr_squared / data_snr_squared, np.sqrt(snr_squared)
