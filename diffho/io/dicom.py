"""One DICOM series as a stack: single-frame, multi-frame or enhanced. pydicom reads the files."""

import collections
import dataclasses
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Real

from .dicom_header import FrameHeader, read_frame_headers
from .exposure import read_exposure
from .itk import itk_reader
from .padding import clamp_padding, find_padding, read_padding_range
from .pooling import require_alike
from .series import PIXEL_TAGS, Series
from .stacks import Image, Stack, colour_error, grey, optional, reading, require_room

if TYPE_CHECKING:
    from pydicom import Dataset

# Slices nearer than this, in mm, are scans of one position.
_SAME_POSITION = 1e-3
# What changes the noise's texture or the signal's contrast. The exposure is compared separately,
# since scanners modulate it from slice to slice.
_SETTINGS = (
    *("ConvolutionKernel", "KVP", "SliceThickness", "FilterType", "ReconstructionAlgorithm"),
    "MonoenergeticEnergyEquivalent",
)


class _Frame(NamedTuple):
    path: Path
    number: int
    stack: Stack
    slope: float
    intercept: float
    padding_range: tuple[float, float] | None
    # Acquisition and instance numbers, which order the frames that share a position.
    rank: tuple[float, float]


def open_dicom(series: Series) -> Stack:
    """The frames, sorted along the normal to their slices."""
    frames = [frame for path, data in series.items() for frame in _read_frames(path, data)]
    require_alike([frame.stack for frame in frames])
    frames.sort(key=lambda frame: frame.rank)
    spacing, slices, header = frames[0].stack.spacing, None, series[frames[0].path]
    # Without positions, multi-frame files are taken to be repeats of one volume.
    position_indices = [f.number for f in frames] if frames[0].stack.shape[0] > 1 else []
    if all(frame.stack.origin for frame in frames):
        heights = np.array([f.stack.origin for f in frames]) @ frames[0].stack.direction[:, 2]
        ordered = np.sort(heights)
        positions = ordered[np.diff(ordered, prepend=-np.inf) > _SAME_POSITION]
        position_of = np.searchsorted(positions, heights, side="right") - 1
        frames = [frames[index] for index in np.argsort(position_of, kind="stable")]
        position_indices = sorted(position_of)
        if len(positions) > 1:
            slices = position_indices
            pitch = float(f"{np.ptp(positions) / (len(positions) - 1):.9g}")
            is_even = np.allclose(np.diff(positions), pitch, rtol=0.02, atol=0)
            if spacing and is_even and len(positions) == len(frames):
                spacing = (*spacing, pitch)
    elif spacing and len(series) == 1:
        with reading(frames[0].path, "pydicom"):
            pitch = abs(FrameHeader(header).get_number("SpacingBetweenSlices", 0.0))
        spacing = (*spacing, pitch) if pitch else spacing

    def load(indices: Sequence[int]) -> Iterator[Image]:
        # Sorting by position interleaves multi-frame files, so each stays decoded until its last
        # frame has been read.
        selected = [frames[index] for index in indices]
        remaining_counts = collections.Counter(frame.path for frame in selected)
        decoded: dict[Path, np.ndarray] = {}
        for frame in selected:
            if frame.path not in decoded:
                decoded[frame.path] = _decode_pixels(frame.path, series[frame.path])
            yield _rescale_frame(frame, decoded[frame.path][frame.number], series[frame.path])
            remaining_counts[frame.path] -= 1
            if not remaining_counts[frame.path]:
                del decoded[frame.path]

    return dataclasses.replace(
        frames[0].stack,
        shape=(len(frames), *frames[0].stack.shape[1:]),
        load=load,
        spacing=spacing,
        slices=slices,
        position_indices=position_indices,
        parts=[frame.stack for frame in frames],
        series=str(header.get("SeriesInstanceUID")),
    )


def _read_frames(path: Path, data: "Dataset") -> list[_Frame]:
    with reading(path, "pydicom"):
        header = FrameHeader(data)
        rows, columns = (int(header.get_number(keyword)) for keyword in ("Rows", "Columns"))
        shape = Stack(str(path), (header.get_frame_count(), rows, columns)).shape
        bit_count = header.get_number("BitsAllocated") * header.get_number("SamplesPerPixel")
        require_room(path, shape, bit_count / 8)
        # pydicom reports these as an AttributeError, which would pass for a programming error.
        required = ["PhotometricInterpretation"]
        required += ["BitsStored", "PixelRepresentation"] if "PixelData" in data else []
        required += ["PlanarConfiguration"] if data.SamplesPerPixel > 1 else []
        if missing := [keyword for keyword in required if not header.get_values(keyword)]:
            raise OSError(f"it has no {missing[0]}")
        headers = read_frame_headers(data)
        frames = [_read_frame(path, each, shape, index) for index, each in enumerate(headers)]
    if len(frames) == shape[0]:
        return frames
    # One position for many frames says nothing of where the later ones lie.
    frame = frames[0]._replace(stack=dataclasses.replace(frames[0].stack, origin=None))
    return [frame._replace(number=number) for number in range(shape[0])]


def _read_frame(path: Path, header: FrameHeader, shape: tuple[int, ...], index: int) -> _Frame:
    direction = np.eye(3)
    if cosines := header.get_numbers("ImageOrientationPatient", 6):
        direction = np.transpose([cosines[:3], cosines[3:], np.cross(cosines[:3], cosines[3:])])
    stack = Stack(
        f"{path}, frame {index + 1}" if shape[0] > 1 else str(path),
        shape,
        # DICOM gives the distance between rows, which is along y, first.
        spacing=header.get_numbers("PixelSpacing", 2)[::-1] or None,
        origin=header.get_numbers("ImagePositionPatient", 3) or None,
        direction=direction,
        settings={tag: text for tag in _SETTINGS if (text := header.get_text(tag))},
        exposure=read_exposure(header),
        unit=header.get_unit(),
    )
    slope, intercept = 1.0, 0.0
    if not header.get_values("LUTDescriptor"):
        slope = header.get_number("RescaleSlope", slope)
        intercept = header.get_number("RescaleIntercept", intercept)
    rank = header.get_number("AcquisitionNumber", 0), header.get_number("InstanceNumber", 0)
    return _Frame(path, index, stack, slope, intercept, read_padding_range(header), rank)


def _decode_pixels(path: Path, data: "Dataset") -> Real[np.ndarray, "frame y x *channel"]:
    """A file's stored values. It drops the pixel data from `data`, so call it once per file."""
    pydicom = optional("pydicom")
    with reading(path, "pydicom"):
        if "TransferSyntaxUID" not in data.file_meta:
            data.file_meta.TransferSyntaxUID = next(
                uid
                for uid in pydicom.uid.UncompressedTransferSyntaxes
                if (uid.is_implicit_VR, uid.is_little_endian) == data.original_encoding
            )
        syntax = data.file_meta.TransferSyntaxUID
        # pydicom offers Pillow for 12-bit JPEG, which Pillow then refuses.
        decodes = pydicom.pixels.get_decoder(syntax).is_available
        decodes &= syntax != pydicom.uid.JPEGExtended12Bit
        stored = pydicom.pixels.pixel_array(data) if decodes else _decoded_by_itk(data)
        # The headers outlive the read, and would keep every file's pixels in memory.
        for key in PIXEL_TAGS:
            data.pop(key, None)
        shape = [FrameHeader(data).get_frame_count(), data.Rows, data.Columns]
        shape += [data.SamplesPerPixel] if data.SamplesPerPixel > 1 else []
        if stored.size != np.prod(shape):
            raise OSError(f"it holds {stored.size} values, and its header describes {shape}")
        return stored.reshape(shape)


def _rescale_frame(
    frame: _Frame, stored: Real[np.ndarray, "y x *channel"], data: "Dataset"
) -> Image:
    """Apply the palette, the lookup table or the rescale, and clamp the padding."""
    pydicom, values = optional("pydicom"), stored
    if data.PhotometricInterpretation == "PALETTE COLOR":
        if "RedPaletteColorLookupTableDescriptor" not in data:
            raise colour_error(frame.path)
        with reading(frame.path, "pydicom"):
            values = pydicom.pixels.apply_color_lut(stored, data)
    elif "ModalityLUTSequence" in data:
        with reading(frame.path, "pydicom"):
            values = pydicom.pixels.apply_modality_lut(stored, data)
    image = grey(values, frame.path) * np.float64(frame.slope)
    image += frame.intercept
    if frame.padding_range and stored.ndim == 2:
        clamp_padding(image, find_padding(stored, *frame.padding_range), frame.stack.unit)
    return image


def _decoded_by_itk(data: "Dataset") -> np.ndarray:
    """Stored values under the codecs that pydicom lacks, such as lossless JPEG and JPEG-LS.

    ITK would apply one frame's rescale to all, so it is shown a copy with nothing but pixels.
    """
    bare = optional("pydicom").Dataset()
    bare.file_meta = data.file_meta
    for key in (
        *("SOPClassUID", "SOPInstanceUID", "SamplesPerPixel", "NumberOfFrames", "Rows", "Columns"),
        *("BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation", "PixelData"),
        *("PhotometricInterpretation", "PlanarConfiguration"),
    ):
        if key in data:
            bare[key] = data[key]
    if data.get("SamplesPerPixel", 1) == 1:
        bare.add_new("PhotometricInterpretation", "CS", "MONOCHROME2")
    bare.save_as(content := io.BytesIO(), enforce_file_format=True)
    with itk_reader(content.getvalue(), "GDCMImageIO") as reader:
        return optional("SimpleITK").GetArrayFromImage(reader.Execute())
