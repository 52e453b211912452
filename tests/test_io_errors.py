"""Readers report malformed data as a damaged file, and programming errors as themselves."""

from pathlib import Path

import numpy as np
import pytest

import diffho as dh
from diffho.io import dicom, read_images, results, tiff
from diffho.io.stacks import ImageFileError

from .test_io_images import VALUES, nibabel, pydicom, sitk, tifffile, write, write_slice

LIBRARY_CALLS = [
    ("a.tif", tifffile, "TiffFile"),
    ("a.tif", tifffile.TiffPage, "asarray"),
    ("a.dcm", pydicom, "dcmread"),
    ("a.dcm", pydicom.pixels, "pixel_array"),
    ("a.nii", nibabel, "load"),
    ("a.mha", sitk.ImageFileReader, "GetSize"),
    ("a.npy", np.lib.format, "read_magic"),
]


@pytest.mark.parametrize(("name", "owner", "attribute"), LIBRARY_CALLS)
def test_changed_library_api_is_not_reported_as_damage(
    tmp_path, monkeypatch, name, owner, attribute
):
    path = write(tmp_path, name)
    monkeypatch.setattr(owner, attribute, lambda: None)
    with pytest.raises(TypeError) as caught:
        read_images(path)
    assert caught.value.__notes__ == [f"Raised while reading {path}."]
    monkeypatch.delattr(owner, attribute)
    with pytest.raises(AttributeError, match=attribute):
        read_images(path)


@pytest.mark.parametrize(
    ("name", "module", "attribute", "replacement", "error_type"),
    [
        ("a.tif", tiff, "_RESOLUTION_UNITS", None, AttributeError),
        ("a.dcm", dicom, "read_frame_headers", lambda _: None, TypeError),
        ("a.tif", tifffile.TiffPageSeries, "axes", "", ValueError),
    ],
)
def test_defect_in_a_reader_is_not_reported_as_damage(
    tmp_path, monkeypatch, name, module, attribute, replacement, error_type
):
    path = write(tmp_path, name)
    monkeypatch.setattr(module, attribute, replacement)
    with pytest.raises(error_type) as caught:
        read_images(path)
    assert not isinstance(caught.value, ImageFileError)


@pytest.mark.parametrize(
    "keyword",
    ["Rows", "BitsAllocated", "BitsStored", "PixelRepresentation", "PhotometricInterpretation"],
)
def test_missing_dicom_attribute_is_named(tmp_path, keyword):
    data = pydicom.dcmread(path := write_slice(tmp_path / "a.dcm", 0))
    del data[keyword]
    data.save_as(path)
    with pytest.raises(ImageFileError, match=f"a.dcm.*has no {keyword}"):
        read_images(path)


@pytest.mark.parametrize(
    ("keyword", "value"), [("RescaleSlope", [1, 2]), ("ImagePositionPatient", [1, 2])]
)
def test_malformed_dicom_attribute_is_named(tmp_path, keyword, value):
    with pytest.raises(ImageFileError, match=f"a.dcm.*{keyword} is"):
        read_images(write_slice(tmp_path / "a.dcm", 0, **{keyword: value}))


def test_truncated_single_page_stack_is_not_filled(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", VALUES.astype("f4"), imagej=True, truncate=True)
    path.write_bytes(path.read_bytes()[:-3000])
    with pytest.raises(ImageFileError, match="truncated"):
        read_images(path)


def test_defect_in_the_optimum_reader_is_not_reported_as_damage(monkeypatch):
    monkeypatch.setattr(results, "Optimum", None)
    with pytest.raises(TypeError):
        dh.load(Path(__file__).parent / "format1" / "optimum.json")


@pytest.mark.parametrize("text", ["[1]", "{}", '{"study": 1}'])
def test_json_that_is_not_an_optimum_is_refused(tmp_path, text):
    (path := tmp_path / "a.json").write_text(text)
    with pytest.raises(ValueError, match="a.json.*not a saved optimum"):
        dh.load(path)
