"""Whether images are alike enough to be samples of one population."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from .exposure import Exposure, compute_mean_exposure, find_dose_mismatch
from .stacks import ImageFileError, Stack

# Headers round their numbers, so equal spacings and directions agree only this well.
_ROUNDING = 1e-4
# In pixels. A Gaussian signal 2 pixels wide (FWHM), moved this far, loses 0.35% of its SNR.
_NEGLIGIBLE_SHIFT = 0.1


def require_alike(stacks: Sequence[Stack]) -> None:
    """Refuse images that differ in size, in pixel spacing or in orientation."""
    shapes = np.array([stack.shape[1:] for stack in stacks])
    pitches = np.array([(stack.spacing or (0, 0))[:2] for stack in stacks])
    axes = np.array([stack.direction.T[:2] for stack in stacks])
    for kind, values, tolerance in (
        ("sizes", shapes, 0),
        ("spacings", pitches, _ROUNDING * pitches[0]),
        ("orientations", axes, 10 * _ROUNDING),
    ):
        for odd in np.nonzero(abs(values - values[0]) > tolerance)[0][:1]:
            usual, other = (v.round(6).tolist() if v.any() else "none" for v in values[[0, odd]])
            raise ImageFileError(
                f"The images have mixed {kind}: {stacks[0].name} has {usual} and "
                f"{stacks[odd].name} has {other}. Move the odd ones away, or list the others."
            )


def shared_settings(named: Iterable[tuple[str, Mapping[str, str]]]) -> dict[str, str]:
    """The scan settings, which must agree among all the named images that state them."""
    seen: dict[str, tuple[str, str]] = {}
    for name, settings in named:
        for tag, value in settings.items():
            first, usual = seen.setdefault(tag, (name, value))
            if value != usual:
                raise _build_mixed_scans_error(f"{tag}: {first} has {usual} and {name} has {value}")
    return {tag: value for tag, (_, value) in seen.items()}


def _build_mixed_scans_error(mismatch: str) -> ImageFileError:
    return ImageFileError(
        f"The scans differ in {mismatch}. Pick scans of one kind, or pool these with "
        "mixed_scans=True (--mixed-scans)."
    )


def get_shared_unit(named_units: Iterable[tuple[str, str | None]]) -> str | None:
    """The unit of the values, which must agree among the named images that state one."""
    names = {unit: name for name, unit in named_units if unit}
    if len(names) > 1:
        examples = " and ".join(f"{name} has {unit}" for unit, name in names.items())
        raise ImageFileError(f"The images have mixed units: {examples}. Pick images of one unit.")
    return next(iter(names), None)


def require_same_dose(scans: Mapping[str, Exposure]) -> None:
    """Refuse named scans whose mean exposures are at different dose levels."""
    if mismatch := find_dose_mismatch(scans):
        raise _build_mixed_scans_error(mismatch)


def require_same_dose_across_series(stacks: Sequence[Stack]) -> None:
    frames: dict[str | None, list[Stack]] = {}
    for stack in stacks:
        frames.setdefault(stack.series, []).extend(stack.parts)
    _require_same_mean_dose([group for group in frames.values() if group])


def require_same_dose_within_series(stack: Stack) -> None:
    """Compare each repeat with the first scan of the same positions, which cancels modulation."""
    frames_by_position: dict[int, list[Stack]] = {}
    for position_index, frame in zip(stack.position_indices, stack.parts, strict=False):
        frames_by_position.setdefault(position_index, []).append(frame)
    for repeat in range(1, max(map(len, frames_by_position.values()), default=1)):
        repeated = [frames for frames in frames_by_position.values() if len(frames) > repeat]
        _require_same_mean_dose([[frames[index] for frames in repeated] for index in (0, repeat)])


def _require_same_mean_dose(scans: Sequence[Sequence[Stack]]) -> None:
    require_same_dose(
        {
            f"the scan of {frames[0].name}": compute_mean_exposure(f.exposure for f in frames)
            for frames in scans
        }
    )


def shared_origin(stacks: Sequence[Stack]) -> tuple[tuple[float, ...] | None, str | None]:
    """The origin that places every image in its plane, or else which image is out of place."""
    first, placed = stacks[0], [stack for stack in stacks if stack.origin]
    if not placed or first.spacing is None:
        return None, None
    for stack in stacks:
        if not stack.origin:
            return None, f"{placed[0].name} states its origin and {stack.name} does not"
    origins = np.array([(*(stack.origin or ()), 0.0)[:3] for stack in stacks])
    shifts = (origins - origins[0]) @ np.linalg.pinv(first.direction)[:2].T
    # The median is that of the usual images, even if the odd one comes first.
    usual = np.median(shifts, axis=0)
    errors = abs((shifts - usual) / first.spacing[:2]).max(axis=1)
    if errors.max() > _NEGLIGIBLE_SHIFT:
        odd = stacks[errors.argmax()]
        other = stacks[np.linalg.norm(shifts - shifts[errors.argmax()], axis=1).argmax()]
        return None, f"{odd.name} starts at {odd.origin} mm and {other.name} at {other.origin} mm"
    origin = origins[0] + first.direction[:, :2] @ usual.round(9)
    return tuple(origin.tolist()[: len(first.origin or ())]), None
