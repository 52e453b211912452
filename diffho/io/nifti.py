"""NIfTI-1, NIfTI-2 and Analyze volumes, as nibabel reads them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from .stacks import Image, Stack, grey, optional, reading, require_real, require_room, stack_shape

_MM_BY_UNIT_CODE = {1: 1e3, 2: 1.0, 3: 1e-3}
_TO_DICOM_AXES = np.diag([-1.0, -1.0, 1.0])


def open_nifti(path: Path) -> Stack:
    nibabel = optional("nibabel")
    with reading(path, "nibabel.global"):
        image = nibabel.load(path)
        with nibabel.openers.ImageOpener(path) as file:
            # As it is stored, since nibabel mends a spacing of 0 to 1.
            header = type(image.header)(file.read(image.header.sizeof_hdr), check=False)
        stored, unit = image.dataobj, int(header.get("xyzt_units", 0)) % 8
    if not stored.dtype.names:
        require_real(stored.dtype, path)
    # The fifth axis holds a pixel's components.
    shape, components = stack_shape(stored.shape[3::-1]), int(np.prod(stored.shape[4:]))
    is_placed = bool(header.get("qform_code", 0) or header.get("sform_code", 0))
    to_mm = _MM_BY_UNIT_CODE.get(unit, 1.0)
    steps = _TO_DICOM_AXES @ image.affine[:3, :3] if is_placed else np.diag(header["pixdim"][1:4])
    pitches = np.linalg.norm(steps, axis=0)
    direction = steps / pitches if is_placed and pitches.all() else np.eye(3)
    origin = _decimals(_TO_DICOM_AXES @ image.affine[:3, 3] * to_mm) if is_placed else None
    # Images along the fourth axis are repeats in time, with no distance between them.
    pitches = pitches[: 3 if max(stored.shape[2:3], default=1) > 1 and pitches[2] else 2]
    # Writers that know no spacing leave 0, or 1 with no unit.
    has_spacing = pitches.all() and (unit or (pitches[:2] != 1).any())

    def load(indices: Sequence[int]) -> Iterator[Image]:
        layout = (*shape[::-1], components), stored.dtype, stored.offset, stored.slope, stored.inter
        with reading(path), nibabel.openers.ImageOpener(image.get_filename()) as file:
            volume = nibabel.arrayproxy.ArrayProxy(file.fobj, layout, mmap=False)
            if components > 1:
                # Each component is a volume of its own, and gzip cannot jump back between them.
                require_room(path, stored.shape, 8)
                volume = np.asarray(volume)
            for index in indices:
                pixels = volume[:, :, index].swapaxes(0, 1)
                if pixels.dtype.names:
                    pixels = structured_to_unstructured(pixels[..., 0])
                yield grey(pixels, path)
            # Reaching the end makes gzip verify its checksum.
            volume[-1, -1, -1, -1]
            file.read(2**16)

    spacing = _decimals(pitches * to_mm) if has_spacing else None
    return Stack(str(path), shape, load, spacing, origin, direction)


def _decimals(values: np.ndarray) -> tuple[float, ...]:
    """Headers are in single precision: 0.324 should not come back as 0.32400000095."""
    return tuple(float(str(np.float32(value))) for value in values)
