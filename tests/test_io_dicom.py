"""Dose levels, units, padding and auxiliary objects in DICOM exports."""

import json

import numpy as np
import pytest

from diffho.io import read_images, read_voxels

from .test_cli import run as run
from .test_io_images import VALUES, dataset, pydicom, write_dicom, write_slice
from .test_io_series import OBSERVE, write_scan


def write_enhanced_scan(path, values, currents, **fields):
    frames = [
        dataset(
            PlanePositionSequence=[dataset(ImagePositionPatient=[0, 0, index])],
            CTExposureSequence=[dataset(XRayTubeCurrentInmA=float(current))],
        )
        for index, current in enumerate(np.broadcast_to(currents, len(values)))
    ]
    fields |= {"SOPClassUID": pydicom.uid.EnhancedCTImageStorage, "SeriesDescription": "Phantom"}
    return write_dicom(path, values, PerFrameFunctionalGroupsSequence=frames, **fields)


def write_padded_slice(path, stored, padding, limit=None, value_representation=None, **fields):
    data = pydicom.dcmread(write_dicom(path, stored, **fields))
    value_representation = value_representation or ("SS" if stored.dtype.kind == "i" else "US")
    data.add_new("PixelPaddingValue", value_representation, padding)
    if limit is not None:
        data.add_new("PixelPaddingRangeLimit", value_representation, limit)
    data.save_as(path)
    return path


@pytest.mark.parametrize(
    ("keyword", "high", "low"),
    [
        ("XRayTubeCurrent", 200, 20),
        ("Exposure", 200, 50),
        ("ExposureInuAs", 200_000, 50_000),
        ("ExposureTime", 1000, 250),
        ("CTDIvol", 1.3, 0.4),
        ("RevolutionTime", 1.0, 0.5),
        ("SpiralPitchFactor", 1.4, 0.6),
    ],
)
def test_series_at_different_doses_are_not_pooled(tmp_path, keyword, high, low):
    for number, value in ((1, high), (2, low)):
        fields = {"XRayTubeCurrent": 200, keyword: value}
        write_scan(tmp_path / str(number), number, VALUES[:2], **fields)
    with pytest.raises(ValueError, match="2 DICOM series"):
        read_images(tmp_path)
    directories = [tmp_path / "1", tmp_path / "2"]
    with pytest.raises(ValueError, match=f"differ in {keyword.removesuffix('InuAs')}:.*S1I0.*S2I0"):
        read_images(directories)
    assert len(read_images(directories, mixed_scans=True)) == 4


@pytest.mark.parametrize("is_shared", [True, False])
def test_enhanced_series_at_different_currents_are_not_pooled(tmp_path, is_shared):
    for number, current in ((1, 200.0), (2, 20.0)):
        path = tmp_path / f"{number}.dcm"
        write_enhanced_scan(path, VALUES[:2], current, SeriesInstanceUID=f"1.{number}")
        if is_shared:
            data = pydicom.dcmread(path)
            data.SharedFunctionalGroupsSequence = data.PerFrameFunctionalGroupsSequence[:1]
            del data.PerFrameFunctionalGroupsSequence
            data.save_as(path)
    with pytest.raises(ValueError, match="(?s)2 DICOM series.*200 mA.*20 mA"):
        read_images(tmp_path)


def test_modulated_repeats_are_pooled(tmp_path):
    currents = np.array([40, 120, 400])
    for number, factor in ((1, 1.0), (2, 1.1)):
        fields = {"SeriesInstanceUID": f"1.{number}", "Exposure": 2 + number}
        write_enhanced_scan(tmp_path / f"{number}.dcm", VALUES[:3], factor * currents, **fields)
    images = read_images(tmp_path)
    assert len(images) == 6
    assert images.exposure["XRayTubeCurrent"] == pytest.approx(1.05 * currents.mean())


def test_enhanced_files_of_the_same_positions_are_interleaved(tmp_path):
    currents = np.array([40, 120, 400])
    write_enhanced_scan(tmp_path / "a.dcm", VALUES[:3], currents, InstanceNumber=1)
    # A shorter repeat has a lower mean current at the same dose level.
    write_enhanced_scan(tmp_path / "b.dcm", VALUES[3:5], currents[:2], InstanceNumber=2)
    np.testing.assert_array_equal(read_images(tmp_path), VALUES[[0, 3, 1, 4, 2]])
    np.testing.assert_array_equal(read_images(tmp_path, step=2), VALUES[[0, 3, 2]])


@pytest.mark.parametrize("position_count", [1, 3])
def test_repeats_within_a_series_must_share_a_dose(tmp_path, position_count):
    for acquisition, exposure in ((1, 200), (2, 50)):
        for index in range(position_count):
            path = tmp_path / f"{acquisition}_{index}.dcm"
            write_slice(path, index, AcquisitionNumber=acquisition, Exposure=exposure)
    with pytest.raises(ValueError, match="differ in Exposure.*1_0.dcm has 200 mAs.*2_0.dcm has 50"):
        read_images(tmp_path)
    assert len(read_images(tmp_path, mixed_scans=True)) == 2 * position_count


def test_observe_requires_one_dose_and_one_unit(run):
    command = f"{OBSERVE} --center 15 10 --present p --absent"
    write_scan("p", 1, VALUES[:6], CTDIvol=12.0)
    write_scan("a", 2, VALUES[6:], CTDIvol=3.0)
    write_scan("z", 3, VALUES[6:], CTDIvol=12.0, RescaleType="Z_EFF")
    code, _, error = run(f"{command} a")
    assert code == 2 and "CTDIvol: --present has 12 mGy and --absent has 3 mGy" in error
    assert json.loads(run(f"{command} a --mixed-scans")[1])["num_absent"] == 6
    code, _, error = run(f"{command} z")
    assert code == 2 and "--absent has RescaleType Z_EFF" in error


def test_real_modulated_series_keeps_its_values(external_data):
    directory = external_data / "ge_revolution"
    files = [pydicom.dcmread(path) for path in directory.glob("*/*.dcm")]
    files.sort(key=lambda data: data.ImagePositionPatient[2])
    assert {data.XRayTubeCurrent for data in files} == {57, 115}
    for paths in (directory, [directory / "300mm", directory / "350mm"]):
        images = read_images(paths)
        np.testing.assert_array_equal(images, [data.pixel_array - 1024 for data in files])
        assert images.unit == "HU"


@pytest.mark.parametrize(
    ("dtype", "stored_padding", "attributes"),
    [
        ("u2", [63536], {"padding": 63536}),
        ("u2", [63536], {"padding": -2000, "value_representation": "SS"}),
        ("i2", [30000], {"padding": 30000}),
        ("u2", [4000, 4050, 4095], {"padding": 4000, "limit": 4095}),
        ("u2", [4000, 4050, 4095], {"padding": 4095, "limit": 4000}),
    ],
)
def test_padding_above_air_is_read_as_air(tmp_path, dtype, stored_padding, attributes):
    stored, expected = (VALUES[0] + 1024).astype(dtype), VALUES[0].copy()
    stored[:4], expected[:4] = np.resize(stored_padding, (4, 30)), -1000
    path = write_padded_slice(tmp_path / "a.dcm", stored, RescaleIntercept=-1024, **attributes)
    np.testing.assert_array_equal(read_images(path).values[0], expected)
    voxels = read_voxels(path, units="HU", water=0.02, pixel_size=1)
    np.testing.assert_allclose(voxels.values[:4], 0, atol=1e-4)


def test_padding_below_air_keeps_its_value(tmp_path):
    stored = VALUES[0].copy()
    stored[:4] = -2000
    path = write_padded_slice(tmp_path / "a.dcm", stored, 63536, value_representation="US")
    np.testing.assert_array_equal(read_images(path).values[0], stored)


def test_padding_value_within_the_image_range_spares_tissue(tmp_path):
    stored = VALUES[0].copy()
    stored[:3, :5] = stored[10:14, 10:14] = stored[-1, -1] = 0
    expected = stored.copy()
    expected[:3, :5] = -1000
    path = write_padded_slice(tmp_path / "a.dcm", stored, 0)
    np.testing.assert_array_equal(read_images(path).values[0], expected)


@pytest.mark.parametrize(
    ("fields", "unit"),
    [
        ({}, "HU"),
        ({"RescaleType": "US"}, "HU"),
        ({"RescaleType": "Hounsfield Unit"}, "HU"),
        ({"RescaleType": "Z_EFF"}, "RescaleType Z_EFF"),
        ({"RescaleType": "MGML"}, "RescaleType MGML"),
        ({"Modality": "MR"}, "Modality MR"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, "ImageType LOCALIZER"),
        (
            {"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "ELECTRON_DENSITY"]},
            "ImageType ELECTRON_DENSITY",
        ),
        (
            {
                "SharedFunctionalGroupsSequence": [
                    dataset(PixelValueTransformationSequence=[dataset(RescaleType="ED")])
                ]
            },
            "RescaleType ED",
        ),
        ({"SOPClassUID": pydicom.uid.SecondaryCaptureImageStorage}, None),
    ],
)
def test_unit_is_read_from_the_header(tmp_path, fields, unit):
    assert read_images(write_slice(tmp_path / "a.dcm", 0, **fields)).unit == unit


def test_another_unit_is_not_read_as_hounsfield_units(tmp_path):
    path = write_slice(tmp_path / "a.dcm", 0, RescaleType="Z_EFF")
    with pytest.raises(ValueError, match="not in HU.*RescaleType Z_EFF"):
        read_voxels(path, units="HU", pixel_size=1)


def test_mixed_units_are_not_pooled(tmp_path):
    write_scan(tmp_path, 1, VALUES[:2])
    write_scan(tmp_path, 2, VALUES[:2], RescaleType="Z_EFF")
    with pytest.raises(ValueError, match="mixed units.*S1I. has HU.*S2I. has RescaleType Z_EFF"):
        read_images(tmp_path, mixed_scans=True)


@pytest.mark.parametrize(
    "fields",
    [
        {"SOPClassUID": pydicom.uid.SecondaryCaptureImageStorage},
        {"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]},
        {"ImageType": ["DERIVED", "SECONDARY", "DOSE_INFO"]},
        {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]},
        {"SOPClassUID": pydicom.uid.RTDoseStorage, "Modality": "RTDOSE"},
    ],
)
def test_auxiliary_series_are_read_only_by_name(tmp_path, fields):
    write_scan(tmp_path, 2, VALUES[:3])
    write_scan(tmp_path, 999, VALUES[:1, :9], SeriesDescription="Report", **fields)
    np.testing.assert_array_equal(read_images(tmp_path), VALUES[:3])
    assert read_images(tmp_path, series=999).shape == (1, 9, 30)


def test_secondary_capture_volume_counts_as_a_scan(tmp_path):
    write_scan(tmp_path, 1, VALUES[:2])
    converted = {"SOPClassUID": pydicom.uid.SecondaryCaptureImageStorage}
    write_scan(tmp_path, 2, VALUES[:2], SeriesDescription="Denoised", **converted)
    with pytest.raises(ValueError, match="2 DICOM series"):
        read_images(tmp_path)


def test_localizer_within_a_series_is_dropped(tmp_path):
    localizer = {
        "ImageType": ["DERIVED", "SECONDARY", "LOCALIZER"],
        "ImageOrientationPatient": [1, 0, 0, 0, 0, -1],
    }
    write_scan(tmp_path, 1, VALUES[:4], odd=localizer)
    np.testing.assert_array_equal(read_images(tmp_path), VALUES[1:4])


@pytest.mark.parametrize("index_name", ["DIRFILE", "report.dcm"])
def test_export_without_images_at_the_top_is_searched(tmp_path, index_name):
    series_directory = tmp_path / "S1000" / "S2010"
    write_scan(series_directory, 201, VALUES[:3])
    index = dataset(SOPClassUID=pydicom.uid.MediaStorageDirectoryStorage, SOPInstanceUID="1.2")
    for directory in (tmp_path, series_directory.parent, series_directory):
        index.save_as(directory / index_name, enforce_file_format=True, implicit_vr=True)
    sources = [tmp_path, series_directory, list(series_directory.iterdir())]
    for paths in sources + [tmp_path / "DIRFILE"] * (index_name == "DIRFILE"):
        np.testing.assert_array_equal(read_images(paths), VALUES[:3])
