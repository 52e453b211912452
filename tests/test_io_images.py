import gzip
import shutil
import subprocess
import sys

import numpy as np
import pytest

from diffho.io import read_images, read_voxels

sitk = pytest.importorskip("SimpleITK")
pydicom = pytest.importorskip("pydicom")
tifffile = pytest.importorskip("tifffile")
nibabel = pytest.importorskip("nibabel")

VALUES = np.random.default_rng(0).integers(-1000, 1000, (12, 20, 30)).astype(np.int16)
SPACING, ORIGIN = (0.324, 0.5, 2.0), (-10.0, 5.0, -7.0)


@pytest.fixture
def folder(tmp_path, capfd):
    (path := tmp_path / "données du scanner").mkdir()
    yield path
    assert capfd.readouterr() == ("", "")


def dataset(**fields):
    data = pydicom.Dataset()
    data.update(fields)
    return data


def write_dicom(path, stored, **fields):
    data = dataset(SOPClassUID=pydicom.uid.CTImageStorage, SeriesInstanceUID="1.2.3")
    data.set_pixel_data(stored, "MONOCHROME2", 16)
    data.update(fields)
    data.save_as(path, enforce_file_format=True)
    return path


def write_slice(path, index, values=None, **fields):
    usual = {
        "PixelSpacing": [0.5, 0.324],
        "ImagePositionPatient": [-10, 5, -7 + 2 * index],
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "RescaleSlope": 0.5,
        "RescaleIntercept": -1024 - index,
        "InstanceNumber": 50 - index,
    }
    stored = 2 * ((VALUES[index] if values is None else values) + 1024 + index)
    return write_dicom(path, stored.astype(np.uint16), **usual | fields)


def write_series(folder):
    return [write_slice(folder / f"IM{5 * index % 12}", index) for index in range(12)]


def write_enhanced(path):
    order = np.random.default_rng(1).permutation(12).tolist()
    frames = [
        dataset(
            PlanePositionSequence=[dataset(ImagePositionPatient=[-10, 5, -7 + 2 * k])],
            PixelValueTransformationSequence=[dataset(RescaleSlope=0.5, RescaleIntercept=k)],
        )
        for k in order
    ]
    shared = dataset(PixelMeasuresSequence=[dataset(PixelSpacing=[0.5, 0.324])])
    write_dicom(
        path,
        np.stack([2 * (VALUES[k] - k) for k in order]),
        SOPClassUID=pydicom.uid.EnhancedCTImageStorage,
        PerFrameFunctionalGroupsSequence=frames,
        SharedFunctionalGroupsSequence=[shared],
    )


def write(folder, name):
    path = folder / name
    if name.endswith(".npy"):
        np.save(path, VALUES)
    elif name.endswith(".npz"):
        np.savez_compressed(path, scan=VALUES)
    elif name.endswith(".dcm"):
        write_enhanced(path)
    elif name == "imagej.tif":
        metadata = {"axes": "ZYX", "unit": "mm", "spacing": 2.0, "cf": 0, "c0": -32768, "c1": 1}
        stored = (VALUES.astype(int) + 32768).astype(np.uint16)
        tifffile.imwrite(path, stored, imagej=True, resolution=(1 / 0.324, 2), metadata=metadata)
    else:
        image = sitk.GetImageFromArray(VALUES)
        image.SetSpacing(SPACING)
        image.SetOrigin(ORIGIN)
        packed = name.startswith(("packed", "lzw"))
        sitk.WriteImage(image, path, packed, compressor="LZW" if "lzw" in name else "")
    return path


NAMES = [
    *("a.npy", "a.npz", "a.dcm", "a.mha", "packed.mha", "a.mhd", "packed.mhd", "a.nii"),
    *("a.nii.gz", "a.tif", "packed.tif", "lzw.tif", "imagej.tif"),
]


@pytest.mark.parametrize("name", NAMES)
def test_every_format_gives_the_same_images(folder, name):
    path = write(folder, name).rename(folder / f"É {name.upper()}")
    images = read_images(str(path))
    np.testing.assert_array_equal(np.asarray(images), VALUES.astype(float), strict=True)
    np.testing.assert_array_equal(read_images(folder, step=5).values, VALUES[::5])
    if ".np" in name:
        assert images.spacing is None
    elif name.endswith(".tif"):
        assert images.spacing == pytest.approx(SPACING[: 3 if "imagej" in name else 2], rel=1e-6)
    else:
        assert (images.spacing, images.origin) == (SPACING, ORIGIN)
        assert images.to_pixels((-10 + 3 * 0.324, 7.25)) == pytest.approx((3, 4.5))


@pytest.mark.parametrize("share", [0, 0.01, 0.3, 0.6, 0.95])
@pytest.mark.parametrize("name", NAMES)
def test_truncated_files_are_refused(folder, name, share):
    path = write(folder, name)
    largest = max(folder.iterdir(), key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[: int(share * largest.stat().st_size)])
    with pytest.raises(ValueError, match="truncated|has no|line"):
        read_images(path)


def test_dicom_series_among_stray_files(folder):
    files = write_series(folder)
    for name in ("notes.txt", "._IM1.dcm", "preview.tif"):
        (folder / name).write_text("stray")
    shutil.copy(files[0], folder / "IM0 copy")
    report = dataset(SOPClassUID=pydicom.uid.BasicTextSRStorage, SOPInstanceUID="1.2")
    report.save_as(folder / "report", enforce_file_format=True, implicit_vr=True)
    images = read_images(folder)
    np.testing.assert_array_equal(images.values, VALUES)
    assert (images.spacing, images.origin) == (SPACING, ORIGIN)
    assert read_images(files[::-1], step=3).spacing[2] == 6
    files[4].unlink()
    assert read_images(folder).spacing == SPACING[:2]


def test_dicom_slices_follow_their_normal(folder):
    for k in range(3):
        place = {"ImagePositionPatient": [-k, 0, 0], "ImageOrientationPatient": [0, 1, 0, 0, 0, -1]}
        write_slice(folder / f"{9 - k}", k, **place)
    images = read_images(folder)
    np.testing.assert_array_equal(images.values, VALUES[:3])
    assert images.to_pixels((-1, 0.648, -2)) == pytest.approx((2, 4))
    with pytest.raises(ValueError, match="not axial"):
        images.to_pixels((0, 0))


def test_step_keeps_every_repeat_of_a_slice(folder):
    for index in range(6):
        write_slice(folder / f"{9 - index}", index // 2, VALUES[index], AcquisitionNumber=index % 2)
    images = read_images(folder, step=2)
    np.testing.assert_array_equal(images.values, VALUES[[0, 1, 4, 5]])
    assert images.spacing == SPACING[:2]


def test_several_series_need_a_choice(folder):
    write_series(folder)
    write_slice(folder / "x", 3, SeriesInstanceUID="1.9", SeriesNumber=7, SeriesDescription="Bone")
    with pytest.raises(ValueError, match=r"(?s)2 DICOM series.*7 'Bone' 1.9"):
        read_images(folder)
    for series in (7, "Bone", "1.9"):
        np.testing.assert_array_equal(read_images(folder, series=series).values, VALUES[3:4])


@pytest.mark.parametrize("compressor", ["JPEG", "JPEG2000"])
def test_compressed_dicom(folder, compressor):
    image = sitk.GetImageFromArray(VALUES[0])
    sitk.WriteImage(image, path := folder / "a.dcm", True, compressor=compressor)
    data = pydicom.dcmread(path)
    assert data.file_meta.TransferSyntaxUID.is_compressed
    data.RescaleSlope, data.RescaleIntercept = 2, -5
    data.save_as(path)
    np.testing.assert_array_equal(read_images(path).values[0], 2 * VALUES[0] - 5)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ValueError, match="truncated"):
        read_images(path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"values": VALUES[0, :10]}, "mixed sizes"),
        ({"PixelSpacing": [0.5, 0.33]}, "mixed spacings"),
        ({"ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}, "mixed orientations"),
        ({"PhotometricInterpretation": "PALETTE COLOR"}, "colour"),
        ({"Rows": 65535, "Columns": 65535, "NumberOfFrames": 9999}, "memory"),
        ({"NumberOfFrames": 2**31 - 1}, "limit"),
    ],
)
def test_an_odd_slice_is_named(folder, fields, message):
    write_slice(folder / "first", 0)
    write_slice(folder / "odd", 1, **fields)
    with pytest.raises(ValueError, match=message) as caught:
        read_images(folder)
    assert "odd" in str(caught.value)


def test_a_slice_cut_in_its_header_is_no_stray_file(folder):
    path = write_series(folder)[3]
    path.write_bytes(path.read_bytes()[:400])
    with pytest.raises(ValueError, match=f"{path.name}.*truncated"):
        read_images(folder)


def test_tiff_folder_in_natural_order(folder):
    for index, image in enumerate(VALUES):
        tifffile.imwrite(folder / f"slice {index}.tif", image, resolution=(72, 72))
    images = read_images(folder, step=2)
    np.testing.assert_array_equal(images.values, VALUES[::2])
    assert images.spacing is None
    with pytest.raises(ValueError, match="no spacing"):
        images.to_pixels((0, 0))
    images = read_images(folder, spacing=0.5)
    assert images.to_pixels((1, -1), relative_to="middle") == (16.5, 7.5)
    with pytest.raises(ValueError, match="no origin"):
        images.to_pixels((0, 0))


def test_ome_spacing_and_stacks_with_one_page(folder):
    sizes = {"axes": "ZYX", "PhysicalSizeX": 324, "PhysicalSizeY": 500, "PhysicalSizeZ": 2000}
    tifffile.imwrite(folder / "a.ome.tif", VALUES, metadata=sizes)
    assert read_images(folder / "a.ome.tif").spacing == pytest.approx(SPACING)
    tifffile.imwrite(folder / "b.tif", VALUES.astype("f4"), imagej=True, truncate=True)
    np.testing.assert_array_equal(read_images(folder / "b.tif").values, VALUES)


def test_mixed_pages_and_colour(folder):
    for image in (VALUES[0], VALUES[1, :9]):
        tifffile.imwrite(folder / "a.tif", image, append=True)
    with pytest.raises(ValueError, match="mixed sizes.*page 2"):
        read_images(folder)
    colours = np.arange(216, dtype=np.uint8).reshape(8, 9, 3)
    np.save(folder / "rgb.npy", colours)
    for name in ("rgb.tif", "rgb.mha", "rgb.nii"):
        sitk.WriteImage(sitk.GetImageFromArray(colours, isVector=True), folder / name)
    tifffile.imwrite(folder / "rgb.ij.tif", VALUES[:2], imagej=True, metadata={"axes": "CYX"})
    for path in folder.glob("rgb.*"):
        with pytest.raises(ValueError, match="colour"):
            read_images(path)
    with pytest.raises(ValueError, match="mixes formats"):
        read_images(folder)


HEADER = (
    "NDims = 3\nDimSize = 30 20 12\nElementType = MET_SHORT\nElementDataFile = s%02d.raw 1 12 1"
)


def write_header(folder, header):
    for index, image in enumerate(VALUES, 1):
        image.tofile(folder / f"s{index:02}.raw")
    (folder / "a.mhd").write_text(header, encoding="utf-8")


@pytest.mark.parametrize(
    "files",
    [
        "s%02d.raw 1 12 1",
        "s%02d.raw 1 12",
        "LIST" + "".join(f"\r\n\ns{k:02}.raw" for k in range(1, 13)),
    ],
)
def test_metaimage_with_a_file_a_slice(folder, files):
    header = HEADER.replace("s%02d.raw 1 12 1", files)
    write_header(folder, "\ufeff" + header.replace("\n", f"\r\n\r\nName = {'x' * 400}\r\n", 1))
    images = read_images(folder)
    np.testing.assert_array_equal(images.values, VALUES)
    assert images.spacing is None


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("30 20 12", "300000 200000 12", "memory"),
        ("30 20 12", "30 21 12", "truncated"),
        ("SHORT", "UCHAR", "more than"),
        ("1 12 1", "1 11 1", "11 files"),
        ("1 12 1", "2 13 1", "s13.raw.*missing"),
        ("%02d", "%s", "pattern"),
        ("ElementType", "ElementSpacing = 0,5 0,5 1\nElementType", "line 3.*decimal points"),
        ("ElementType", "ElementSpaceing = 2 2 1\nElementType", "Write ElementSpacing"),
    ],
)
def test_bad_metaimage_headers(folder, old, new, message):
    write_header(folder, HEADER.replace(old, new))
    with pytest.raises(ValueError, match=message):
        read_images(folder)


def test_metaimage_byte_order_skipped_bytes_and_slope(folder):
    (folder / "b.raw").write_bytes(bytes(7) + VALUES.astype(">i2").tobytes())
    for skipped in (7, -1):
        keys = f"HeaderSize = {skipped}\nElementByteOrderMSB = True\n"
        keys += "ElementToIntensityFunctionSlope = 2\nElementDataFile = b.raw"
        write_header(folder, HEADER.split("ElementDataFile")[0] + keys)
        np.testing.assert_array_equal(read_images(folder).values, 2 * VALUES)


@pytest.mark.parametrize("name", ["turned.mha", "turned.nii"])
def test_centres_follow_the_files_axes(folder, name):
    image = sitk.GetImageFromArray(VALUES)
    image.SetSpacing(SPACING)
    image.SetDirection((0, -1, 0, 1, 0, 0, 0, 0, 1))
    sitk.WriteImage(image, folder / name)
    center = image.TransformIndexToPhysicalPoint((7, 3, 0))[:2]
    assert read_images(folder).to_pixels(center) == pytest.approx((7, 3))


def test_gzipped_nifti_beside_a_plain_namesake(folder):
    sitk.WriteImage(sitk.GetImageFromArray(-VALUES), folder / "a.nii")
    np.testing.assert_array_equal(read_images(write(folder, "a.nii.gz")).values, VALUES)


def test_damaged_nifti(folder):
    path = write(folder, "a.nii")
    content = path.read_bytes()
    (folder / "b.nii.gz").write_bytes(gzip.compress(content[:-100]))
    with pytest.raises(ValueError, match="truncated"):
        read_images(folder / "b.nii.gz")
    path.write_bytes(content[:42] + np.int16([32000] * 3).tobytes() + content[48:])
    with pytest.raises(ValueError, match="memory"):
        read_images(path)
    packed = bytearray(gzip.compress(content, compresslevel=0))
    packed[1000] ^= 1
    (folder / "b.nii.gz").write_bytes(packed)
    with pytest.raises(ValueError, match="damaged.*CRC"):
        read_images(folder / "b.nii.gz", step=5)


def test_nifti_keeps_nan(folder):
    masked = np.where(VALUES > 0, VALUES, np.nan)
    sitk.WriteImage(sitk.GetImageFromArray(masked), path := folder / "a.nii")
    np.testing.assert_array_equal(read_images(path).values, masked)
    with pytest.raises(ValueError, match="finite"):
        read_voxels(path, units="HU", water=0.02)


def test_numpy_archives_and_pickles(folder):
    np.savez(folder / "a.npz", present=VALUES, absent=VALUES[0], code=np.array([[print]]))
    assert read_images(folder, key="absent").shape == (1, 20, 30)
    for key, message in ((None, "Pick one"), ("presnt", "'present'"), ("code", "type object")):
        with pytest.raises(ValueError, match=message):
            read_images(folder, key=key)


def test_only_numpy_files_read_without_the_extra(folder, monkeypatch):
    paths = [write(folder, name) for name in ("a.npy", "a.dcm", "a.mha", "a.nii", "a.tif")]
    for module in ("SimpleITK", "pydicom", "tifffile", "nibabel"):
        monkeypatch.setitem(sys.modules, module, None)
    assert len(read_images(paths[0])) == 12
    for path in paths[1:]:
        with pytest.raises(ImportError, match=r'pip install "\.\[images\]"'):
            read_images(path)


def test_importing_loads_no_heavy_library():
    code = (
        "import sys; sys.argv[0] = 'diffho'; import diffho.io; "
        "assert not {'jax', 'SimpleITK', 'pydicom', 'tifffile', 'nibabel'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_public_metaimage_set(external_data):
    folder = external_data / "lcd_ct" / "signal_present"
    expected = [np.fromfile(raw, "<i2").reshape(256, 256) for raw in sorted(folder.glob("*.raw"))]
    for path in (folder, folder / "signal_present.mhd"):
        np.testing.assert_array_equal(read_images(path).values, expected)


def test_voxels_never_take_hounsfield_units_for_attenuation(folder):
    path = write(folder, "a.mha")
    for options in ({}, {"water": 0.02}, {"units": "HU", "water": 0.2}):
        with pytest.raises(ValueError, match="water"):
            read_voxels(path, **options)
    voxels = read_voxels(path, units="HU", water=0.02)
    np.testing.assert_allclose(voxels.values, 0.02 + VALUES * 2e-5, atol=1e-15)
    assert tuple(voxels.pixel_size.tolist()) == SPACING
    signal = read_voxels(path, units="HU difference", water=0.02, index=3)
    np.testing.assert_allclose(signal.values, VALUES[3] * 2e-5)


def test_voxels_need_a_size(folder):
    np.save(path := folder / "a.npy", np.full((5, 6), 0.02))
    with pytest.raises(ValueError, match="pixel_size"):
        read_voxels(path)
    np.testing.assert_array_equal(read_voxels(path, pixel_size=0.5).values, np.load(path))


def test_a_header_without_an_origin_gives_none(folder):
    header = "NDims = 3\nDimSize = 30 20 12\nElementType = MET_SHORT\nElementSpacing = 1 1 1\n"
    (file := folder / "a.mha").write_bytes(
        f"{header}ElementDataFile = LOCAL\n".encode() + VALUES.tobytes()
    )
    assert read_images(file).origin is None
    sitk.WriteImage(sitk.GetImageFromArray(VALUES), str(file := folder / "a.nii"))
    assert read_images(file).origin == (0, 0, 0)
    content = bytearray(file.read_bytes())
    # qform_code and sform_code.
    content[252:256] = bytes(4)
    file.write_bytes(content)
    assert read_images(file).origin is None


@pytest.mark.parametrize("names", [["z_1.25", "z_1.5"], ["z_-2", "z_1"]])
def test_names_that_may_be_positions_are_not_sorted_as_counters(folder, names):
    for name, image in zip(names, VALUES, strict=False):
        np.save(folder / f"{name}.npy", image)
    with pytest.raises(ValueError, match="signs and decimals"):
        read_images(folder)


def test_a_stray_dicom_file_does_not_hide_the_other_images(folder):
    for index in (1, 2, 10):
        np.save(folder / f"slice-{index}.npy", VALUES[index])
    np.testing.assert_array_equal(read_images(folder), VALUES[[1, 2, 10]])
    write_slice(folder / "scout.dcm", 0)
    with pytest.raises(ValueError, match="mixes formats"):
        read_images(folder)
