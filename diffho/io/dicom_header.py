"""Validated access to the attributes of one DICOM frame, in a classic or an enhanced file."""

import functools
import math
import numbers
from typing import TYPE_CHECKING, Any, final

import numpy as np

from .stacks import optional

if TYPE_CHECKING:
    from pydicom import Dataset

# The functional group macros in which an enhanced file stores the attributes that are read.
_MACROS = (
    *("CTReconstructionSequence", "CTXRayDetailsSequence", "MultienergyCTCharacteristicsSequence"),
    *("PixelMeasuresSequence", "PlaneOrientationSequence", "PlanePositionSequence"),
    *("PixelValueTransformationSequence", "CTImageFrameTypeSequence"),
    *("CTExposureSequence", "CTTableDynamicsSequence", "CTAcquisitionDetailsSequence"),
)
_NON_CT_MODALITIES = {
    *("MR", "PT", "NM", "US", "CR", "DX", "MG", "XA", "RF"),
    *("RTDOSE", "RTIMAGE", "SEG"),
}
# Values of ImageType that mark a scout view or a report, and not a slice.
AUXILIARY_IMAGE_TYPES = {"LOCALIZER", "SCREEN SAVE", "DOSE_INFO", "CT_SOM5 PROT"}
_NON_HU_IMAGE_TYPES = AUXILIARY_IMAGE_TYPES | {
    *("EFF_ATOMIC_NUM", "ELECTRON_DENSITY", "MAT_FRACTIONAL", "MAT_VALUE_BASED")
}


@final
class FrameHeader:
    """Looks up the frame's own attributes, then the shared ones, then the file's.

    A malformed value raises `OSError`, which `reading` reports as a damaged file.
    """

    def __init__(self, data: "Dataset", frame_index: int | None = None) -> None:
        groups = list(_get_value(data, "SharedFunctionalGroupsSequence") or [])
        per_frame = _get_value(data, "PerFrameFunctionalGroupsSequence")
        if per_frame and frame_index is not None:
            groups.insert(0, per_frame[frame_index])
        items = [item for g in groups for key in _MACROS for item in _get_value(g, key) or []]
        self._datasets = [*items, *(_get_value(data, "ModalityLUTSequence") or []), data]

    def get_values(self, keyword: str) -> tuple[Any, ...]:
        for dataset in self._datasets:
            if (value := _get_value(dataset, keyword)) not in (None, ""):
                return tuple(np.atleast_1d(value).tolist())
        return ()

    def get_text(self, keyword: str) -> str:
        return "\\".join(
            f"{value:.4g}" if isinstance(value, numbers.Real) else str(value)
            for value in self.get_values(keyword)
        )

    def get_numbers(self, keyword: str, count: int) -> tuple[float, ...]:
        """`count` finite numbers, or none if the attribute is absent."""
        values = self.get_values(keyword)
        are_finite = all(isinstance(x, numbers.Real) and math.isfinite(x) for x in values)
        if values and (len(values) != count or not are_finite):
            raise OSError(f"{keyword} is {str(values)[:80]}; expected {count} finite number(s)")
        return tuple(map(float, values))

    def get_number(self, keyword: str, default: float | None = None) -> float:
        """Without a `default`, the attribute is required."""
        if values := self.get_numbers(keyword, 1):
            return values[0]
        if default is None:
            raise OSError(f"it has no {keyword}")
        return default

    def get_frame_count(self) -> int:
        return int(self.get_number("NumberOfFrames", 1)) or 1

    def get_unit(self) -> str | None:
        """The string "HU", or else the attribute that declares another unit, or None."""
        if (modality := self.get_text("Modality")) in _NON_CT_MODALITIES:
            return f"Modality {modality}"
        for keyword in ("RescaleType", "ModalityLUTType"):
            # "US" means unspecified. GDCM writes it into CT images that are in HU.
            if (unit := self.get_text(keyword)) not in ("", "US") and not _is_hounsfield(unit):
                return f"{keyword} {unit}"
        for keyword in ("FrameType", "ImageType"):
            if image_types := _NON_HU_IMAGE_TYPES.intersection(self.get_values(keyword)):
                return f"{keyword} {min(image_types)}"
        sop_class = optional("pydicom").uid.UID(self.get_text("SOPClassUID"))
        is_ct = modality == "CT" or "CT Image Storage" in sop_class.name
        return "HU" if is_ct or _is_hounsfield(self.get_text("RescaleType")) else None


def read_frame_headers(data: "Dataset") -> list[FrameHeader]:
    """One header per frame, or a single header if the frames have no attributes of their own."""
    header = FrameHeader(data)
    if not (per_frame := _get_value(data, "PerFrameFunctionalGroupsSequence")):
        return [header]
    if len(per_frame) < (frame_count := header.get_frame_count()):
        raise OSError(f"it describes {len(per_frame)} of its {frame_count} frames")
    return [FrameHeader(data, index) for index in range(frame_count)]


def _is_hounsfield(unit: str) -> bool:
    return unit.upper() == "HU" or unit.upper().startswith("HOUNS")


def _get_value(data: "Dataset", keyword: str) -> Any:
    """Equivalent to `data.get(keyword)`, which is slow for the many tags that are absent."""
    return data[tag].value if (tag := _get_tag(keyword)) in data.keys() else None  # noqa: SIM118


@functools.cache
def _get_tag(keyword: str) -> int:
    return optional("pydicom").tag.Tag(keyword)
