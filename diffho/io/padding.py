"""The pixels of a DICOM frame that are padding outside the field of view."""

import numpy as np
from jaxtyping import Bool, Float

from .dicom_header import FrameHeader
from .stacks import Image

_AIR_HU = -1000.0
_PADDING_ATTRIBUTES = [
    (f"{prefix}PixelPaddingValue", f"{prefix}PixelPaddingRangeLimit")
    for prefix in ("", "Float", "DoubleFloat")
]


def read_padding_range(header: FrameHeader) -> tuple[float, float] | None:
    """The lowest and the highest stored value that mark padding."""
    for value_keyword, limit_keyword in _PADDING_ATTRIBUTES:
        if not header.get_values(value_keyword):
            continue
        if value_keyword != "PixelPaddingValue" and np.isnan(header.get_values(value_keyword)[0]):
            return None
        value = header.get_number(value_keyword)
        bounds = [value, header.get_number(limit_keyword, value)]
        if value_keyword == "PixelPaddingValue":
            # Writers confuse the value representations US and SS, so compare the stored bits.
            modulus = 2 ** int(header.get_number("BitsStored"))
            lowest = -modulus // 2 if header.get_number("PixelRepresentation") else 0
            bounds = [(bound - lowest) % modulus + lowest for bound in bounds]
        return min(bounds), max(bounds)
    return None


def find_padding(stored: Image, low: float, high: float) -> Bool[np.ndarray, "y x"]:
    """The mask of padding, given the range of stored values that marks it.

    DICOM requires that range to lie outside the image's own. A stale attribute may lie within it,
    and would then match tissue, so only regions that fill a corner count.
    """
    mask = (stored >= low) & (stored <= high)
    if not (mask.any() and stored.min() < low and stored.max() > high):
        return mask
    from scipy import ndimage

    seeds = np.zeros_like(mask)
    for rows in (slice(2), slice(-2, None)):
        for columns in (slice(2), slice(-2, None)):
            seeds[rows, columns] = mask[rows, columns].all()
    return ndimage.binary_propagation(seeds, mask=mask)


def clamp_padding(
    image: Float[np.ndarray, "y x"], mask: Bool[np.ndarray, "y x"], unit: str | None
) -> None:
    """In place, lower the padding to air or, if `unit` is not HU, to the image's minimum."""
    np.minimum(image, _AIR_HU if unit == "HU" else image.min(), out=image, where=mask)
