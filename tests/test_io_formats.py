"""Image files as other programs export them."""

import sys

import numpy as np
import pytest

from diffho.io import read_images, read_voxels

from .test_io_images import (
    ORIGIN,
    SPACING,
    VALUES,
    dataset,
    nibabel,
    pydicom,
    sitk,
    tifffile,
    write,
    write_dicom,
)

BYTES = (VALUES % 256).astype(np.uint8)
RGB = np.repeat(BYTES[..., None], 3, axis=-1)
# NIfTI's x and y run against DICOM's.
AFFINE = np.array([[-0.324, 0, 0, 10], [0, -0.5, 0, -5], [0, 0, 2, -7], [0, 0, 0, 1]])


@pytest.fixture(autouse=True)
def nothing_is_printed(capfd):
    yield
    assert capfd.readouterr() == ("", "")


def assert_reads(path, expected, **options):
    images = read_images(path, **options)
    np.testing.assert_array_equal(images.values, np.asarray(expected, float), strict=True)
    return images


@pytest.mark.parametrize("name", ["a.mha", "a.mhd"])
def test_metaimage_that_itk_converted_from_nifti(tmp_path, name, capfd):
    image = sitk.ReadImage(write(tmp_path, "a.nii"))
    for key in ("toffset", "position"):
        image.SetMetaData(key, "0")
    sitk.WriteImage(image, tmp_path / name)
    # ITK warns of the metadata that it leaves out.
    capfd.readouterr()
    assert b"toffset" in (tmp_path / name).read_bytes()
    images = assert_reads(tmp_path / name, VALUES)
    assert images.spacing == pytest.approx(SPACING) and images.origin == ORIGIN


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("Nifti2Image", "a.nii"),
        ("Nifti2Image", "a.nii.gz"),
        ("Nifti1Pair", "a.hdr"),
        ("Nifti1Pair", "a.img"),
        ("Nifti1Pair", "A.IMG"),
        ("Nifti2Pair", "a.img.gz"),
    ],
)
def test_nifti_2_and_pairs(tmp_path, kind, name):
    getattr(nibabel, kind)(VALUES.T, AFFINE).to_filename(tmp_path / name)
    for paths in (tmp_path / name, tmp_path, list(tmp_path.iterdir())):
        images = assert_reads(paths, VALUES)
        assert (images.spacing, images.origin) == (SPACING, ORIGIN)


def test_analyze_has_a_spacing_and_no_origin(tmp_path):
    nibabel.AnalyzeImage(VALUES.T, AFFINE).to_filename(tmp_path / "a.hdr")
    images = assert_reads(tmp_path, VALUES)
    assert (images.spacing, images.origin) == (SPACING, None)
    (tmp_path / "a.img").unlink()
    with pytest.raises(ValueError, match=r"a\.img"):
        read_images(tmp_path)


def test_nifti_scale_units_and_unknown_spacing(tmp_path):
    image = nibabel.Nifti1Image(VALUES.T, AFFINE * [[1e3], [1e3], [1e3], [1]])
    image.header.set_xyzt_units("micron")
    image.header.set_slope_inter(0.5, -3)
    image.to_filename(path := tmp_path / "a.nii")
    images = assert_reads(path, VALUES * 0.5 - 3)
    assert (images.spacing, images.origin) == (SPACING, ORIGIN)
    nibabel.Nifti1Image(VALUES.T[:, :, None], np.eye(4)).to_filename(path)
    assert assert_reads(path, VALUES).spacing is None
    image = nibabel.Nifti1Image(VALUES[0].T, None)
    image.header.set_xyzt_units("mm")
    image.header["pixdim"][1:3] = 0
    image.to_filename(path)
    assert assert_reads(path, VALUES[:1]).spacing is None


def test_sheared_nifti(tmp_path):
    affine = AFFINE.copy()
    affine[1, 2] = 0.7
    nibabel.Nifti1Image(VALUES.T, affine).to_filename(path := tmp_path / "a.nii")
    images = assert_reads(path, VALUES)
    point = (affine @ [7, 3, 9, 1])[:3] * [-1, -1, 1]
    assert images.to_pixels(point) == pytest.approx((7, 3), abs=1e-5)
    with pytest.raises(ValueError, match="sheared"):
        images.to_pixels(point[:2])
    with pytest.raises(ValueError, match="sheared"):
        read_voxels(path, units="HU", water=0.02)
    assert read_voxels(path, units="HU", water=0.02, index=0).values.shape == (20, 30)


@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "packbits", "zstd"])
def test_tiff_is_never_flipped_and_thumbnails_are_passed_over(tmp_path, compression):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(RGB[0, :5, :6], subfiletype=1, compression=compression, metadata=None)
        for image in VALUES:
            file.write(image, compression=compression, extratags=[(274, 3, 1, 4)], metadata=None)
    assert assert_reads(tmp_path, VALUES).direction.diagonal().tolist() == [1, -1, 1]
    tifffile.imwrite(tmp_path / "b.tif", VALUES)
    with pytest.raises(ValueError, match="mixed orientations"):
        read_images(tmp_path)


def test_a_description_left_from_before_an_edit_is_passed_over(tmp_path):
    stale = {"description": '{"shape": [6, 50, 50]}', "metadata": None}
    tifffile.imwrite(tmp_path / "a.tif", VALUES, **stale)
    assert_reads(tmp_path, VALUES)


def test_a_missing_codec_is_not_called_damage(tmp_path, monkeypatch):
    path = write(tmp_path, "lzw.tif")
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(ImportError, match="need imagecodecs"):
        read_images(path)


@pytest.mark.parametrize("count", [3, 4])
@pytest.mark.parametrize(
    "options",
    [
        {"photometric": "rgb", "planarconfig": "separate"},
        # Recent versions of tifffile default to "composite", which declares colour channels.
        {"imagej": True, "metadata": {"mode": "grayscale"}},
        {"imagej": True, "metadata": {"axes": "ZYX"}},
        {"ome": True},
    ],
)
# tifffile warns that it will stop saving such arrays as colours.
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tifffile_stacks_of_three_or_four_slices(tmp_path, count, options):
    tifffile.imwrite(tmp_path / "a.tif", VALUES[:count], **options)
    assert_reads(tmp_path, VALUES[:count])
    assert_reads(tmp_path, VALUES[:count:2], step=2)


def test_planes_of_bytes_are_colours_unless_their_axis_is_named(tmp_path):
    planar = {"photometric": "rgb", "planarconfig": "separate"}
    tifffile.imwrite(path := tmp_path / "a.tif", BYTES[:3], **planar)
    with pytest.raises(ValueError, match="colour.*minisblack"):
        read_images(path)
    tifffile.imwrite(path, BYTES[:3], metadata={"axes": "ZYX"}, **planar)
    assert_reads(path, BYTES[:3])
    tifffile.imwrite(path, BYTES[[0, 0, 0]], **planar)
    assert_reads(path, BYTES[:1])
    tifffile.imwrite(path, VALUES[:3], imagej=True, metadata={"mode": "composite"})
    with pytest.raises(ValueError, match="colour"):
        read_images(path)


@pytest.mark.parametrize("name", ["a.tif", "a.mha", "a.nii", "a.nii.gz", "a.npy", "a.dcm"])
def test_grey_saved_as_rgb(tmp_path, name):
    if name == "a.npy":
        np.save(tmp_path / name, RGB)
    elif name == "a.dcm":
        data = dataset(SOPClassUID=pydicom.uid.SecondaryCaptureImageStorage)
        data.set_pixel_data(RGB, "RGB", 8)
        data.save_as(tmp_path / name, enforce_file_format=True)
    else:
        sitk.WriteImage(sitk.GetImageFromArray(RGB, isVector=True), tmp_path / name)
    assert_reads(tmp_path, BYTES)


def test_grey_in_niftis_own_rgb_type(tmp_path):
    pixels = RGB.view([(colour, "u1") for colour in "RGB"])[..., 0]
    nibabel.Nifti1Image(pixels.T, AFFINE).to_filename(tmp_path / "a.nii")
    assert_reads(tmp_path, BYTES)


def test_only_a_uniform_alpha_is_passed_over(tmp_path):
    pixels = np.dstack([RGB[0], np.full_like(BYTES[0], 255)])
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="rgb")
    assert_reads(tmp_path, BYTES[:1])
    pixels[3, 4, 3] = 0
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="rgb")
    with pytest.raises(ValueError, match="several values"):
        read_images(tmp_path)


def test_tiff_palettes(tmp_path):
    reversed_grey = np.tile(np.arange(255, -1, -1, dtype=np.uint16) * 257, (3, 1))
    tifffile.imwrite(path := tmp_path / "a.tif", BYTES, colormap=reversed_grey)
    assert_reads(path, 255 - BYTES)
    red = reversed_grey * np.uint16([[1], [0], [0]])
    tifffile.imwrite(path, BYTES, colormap=red)
    with pytest.raises(ValueError, match="colour"):
        read_images(path)
    tifffile.imwrite(path, BYTES[0], colormap=red, imagej=True)
    assert_reads(path, BYTES[:1])


@pytest.mark.parametrize(("implicit", "order"), [(True, "<"), (False, "<"), (False, ">")])
def test_dicom_without_a_preamble(tmp_path, implicit, order):
    data = dataset(SOPClassUID=pydicom.uid.CTImageStorage)
    data.set_pixel_data(VALUES[0], "MONOCHROME2", 16)
    del data.file_meta
    data.PixelData = VALUES[0].astype(f"{order}i2").tobytes()
    data.save_as(tmp_path / "a.dcm", implicit_vr=implicit, little_endian=order == "<")
    assert_reads(tmp_path, VALUES[:1])


def test_dicom_lookup_tables(tmp_path):
    table = np.arange(256, dtype="<u2")[::-1] * 3
    data = pydicom.dcmread(write_dicom(path := tmp_path / "a.dcm", BYTES[0].astype("u2")))
    data.PhotometricInterpretation = "PALETTE COLOR"
    for colour in ("Red", "Green", "Blue"):
        data.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        data.add_new(f"{colour}PaletteColorLookupTableData", "OW", table.tobytes())
    data.save_as(path)
    assert_reads(path, table[BYTES[:1]])
    lookup = dataset()
    lookup.add_new("LUTDescriptor", "US", [256, 0, 16])
    lookup.add_new("LUTData", "US", table.tolist())
    write_dicom(path, BYTES[0].astype("u2"), ModalityLUTSequence=[lookup])
    assert_reads(path, table[BYTES[:1]])
