"""Which DICOM images are pooled, and where `observe` looks in them."""

import json
from pathlib import Path

import numpy as np
import pytest

import diffho as dh
from diffho.io import folders, read_images, read_voxels

from .cases import approx
from .test_cli import run as run
from .test_io_images import VALUES, dataset, pydicom, write_enhanced, write_slice

USUAL = {"ConvolutionKernel": "B30f", "KVP": 120, "SliceThickness": 2}


def write_scan(folder, number, images, odd=None, **fields):
    """A series, whose first slice alone has the fields in `odd`."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    labels = {"SeriesInstanceUID": f"1.{number}", "SeriesNumber": number}
    for index, image in enumerate(images):
        own = USUAL | labels | {"SeriesDescription": "Phantom"} | fields
        own |= odd if odd and index == 0 else {}
        write_slice(Path(folder, f"S{number}I{index}"), index, image, **own)


@pytest.fixture
def classes():
    """Images with and without a lesion at pixel (20, 8), which is (−3.52, 9) mm."""
    present, absent = np.random.default_rng(0).integers(-50, 50, (2, 12, 20, 30))
    present[:, 7:10, 19:22] += 40
    return present, absent


OBSERVE = "observe --json --size 9 --fwhm 3 --count 2"
AT_LESION = f"{OBSERVE} --present p --absent a --center-mm -3.52 9"


def snr_at_lesion(present, absent):
    return dh.estimation.unknown_means(
        *(stack[:, 4:13, 16:25] for stack in (present, absent)),
        channels=dh.LaguerreGauss(2, 3 * 0.324),
        pixel_size=(0.324, 0.5),
    ).snr


def test_a_slightly_shifted_slice_does_not_move_the_centre(run, classes):
    for name, images in zip("pa", classes, strict=True):
        write_scan(name, 1, images, odd={"ImagePositionPatient": [-9.97, 5, -7]})
    assert read_images("p").origin == pytest.approx((-10, 5, -7))
    assert json.loads(run(AT_LESION)[1])["snr"] == approx(snr_at_lesion(*classes))


@pytest.mark.parametrize("position", [[-9.9, 5, -7], [-10, 8, -7], None])
def test_a_slice_out_of_place_is_named(run, classes, position):
    for name, images in zip("pa", classes, strict=True):
        write_scan(name, 1, images, odd={"ImagePositionPatient": position})
    code, text, error = run(AT_LESION)
    assert (code, text) == (2, "") and "no origin in common" in error and "S1I0" in error
    with pytest.raises(ValueError, match="shifted|spacing"):
        read_voxels("p", units="HU", water=0.02)
    text = run(f"{OBSERVE} --present p --absent a --center 20 8")[1]
    assert json.loads(text)["snr"] == approx(snr_at_lesion(*classes))


@pytest.mark.parametrize(
    ("tag", "value"),
    [("ConvolutionKernel", ["Br64", "3"]), ("KVP", 80), ("SliceThickness", 0.6)],
)
def test_scans_of_different_kinds_are_not_pooled(run, classes, tag, value):
    write_scan("p", 1, classes[0])
    write_scan("a", 2, classes[1], **{tag: value})
    write_scan("mixed", 3, classes[1], odd={tag: value})
    for paths in ("mixed", ["p", "a"]):
        with pytest.raises(ValueError, match=f"differ in {tag}.*S[23]I0"):
            read_images(paths)
    code, _, error = run(AT_LESION)
    assert code == 2 and f"differ in {tag}: --present has {USUAL[tag]} and --absent" in error
    assert json.loads(run(AT_LESION, "--mixed-scans")[1])["snr"] == approx(snr_at_lesion(*classes))


def test_tube_current_spelling_and_missing_tags_are_no_difference(tmp_path):
    odd = {"XRayTubeCurrent": 30, "KVP": "120.000", "ConvolutionKernel": None}
    write_scan(tmp_path, 1, VALUES, odd=odd, XRayTubeCurrent=200)
    images = read_images(tmp_path)
    np.testing.assert_array_equal(images.values, VALUES)
    assert images.settings == {tag: str(value) for tag, value in USUAL.items()}


def test_an_enhanced_files_frames_are_compared(tmp_path):
    write_enhanced(path := tmp_path / "a.dcm")
    data = pydicom.dcmread(path)
    for index, frame in enumerate(data.PerFrameFunctionalGroupsSequence):
        frame.CTXRayDetailsSequence = [dataset(KVP=80 if index == 4 else 140)]
    data.save_as(path)
    with pytest.raises(ValueError, match="KVP.*frame 5 has 80"):
        read_images(path)


def test_repeat_scans_are_pooled_in_order(tmp_path):
    for number, images in zip((9, 10, 11), np.split(VALUES, 3), strict=True):
        write_scan(tmp_path, number, images, XRayTubeCurrent=190 + number)
    for series in (None, "Phantom", [9, 10, "1.11", "Phantom"], range(9, 12)):
        images = read_images(tmp_path, series=series)
        np.testing.assert_array_equal(images.values, VALUES)
        assert images.series == ("1.9", "1.10", "1.11") and len(images.spacing) == 2
    np.testing.assert_array_equal(read_images(tmp_path, step=3), VALUES[[0, 3, 4, 7, 8, 11]])
    with pytest.raises(ValueError, match="no series '12'"):
        read_images(tmp_path, series=[9, 12])
    with pytest.raises(ValueError, match="3 scans"):
        read_voxels(tmp_path, units="HU", water=0.02, pixel_size=1)


@pytest.mark.parametrize(
    ("fields", "shown"), [({"XRayTubeCurrent": 50}, "50 mA"), ({"PatientID": "B"}, "ID B")]
)
def test_other_doses_and_objects_are_pooled_only_by_name(tmp_path, fields, shown):
    write_scan(tmp_path, 1, VALUES[:6], XRayTubeCurrent=100)
    write_scan(tmp_path, 2, VALUES[6:], **{"XRayTubeCurrent": 100} | fields)
    with pytest.raises(ValueError, match=f"(?s)2 DICOM series.*{shown}"):
        read_images(tmp_path, series="Phantom")
    np.testing.assert_array_equal(read_images(tmp_path, series=[1, 2]), VALUES)


def test_observe_uses_every_series_or_refuses(run, classes):
    for number, images in enumerate(np.split(np.concatenate(classes), 4), 1):
        write_scan("disc", number, images)
    line = f"{OBSERVE} --present disc --absent disc --center 20 8"
    text = run(f"{line} --present-series 1 --present-series 2 --absent-series 3 --absent-series 4")
    assert json.loads(text[1])["snr"] == approx(snr_at_lesion(*classes))
    text = run(f"{line} --series 2 --series 3")
    assert json.loads(text[1])["snr"] == approx(snr_at_lesion(classes[0][6:], classes[1][:6]))
    for options, message in (
        ("--series 1 --series 2 --series 3 --series 4", "--present-series"),
        ("--key a --key b --key c", "--key is given 3 times"),
        ("--series 1 --absent-series 2", "not both"),
        ("--series Phantom --series 4", "1.4 is in both classes"),
        ("", "in both classes"),
    ):
        code, _, error = run(f"{line} {options}")
        assert code == 2 and message in error


@pytest.mark.parametrize("has_index", [True, False])
def test_an_exported_disc(tmp_path, has_index, monkeypatch):
    write_scan(tmp_path / "DICOM/PA1/ST1/SE2", 2, VALUES)
    scout = {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"], "SeriesDescription": "Scout"}
    write_scan(tmp_path / "DICOM/PA1/ST1/SE1", 1, VALUES[:1, :9], **scout)
    write_scan(tmp_path / ".Trash", 3, VALUES[:1])
    (tmp_path / "AUTORUN.INF").write_text("[autorun]")
    if has_index:
        index = dataset(SOPClassUID=pydicom.uid.MediaStorageDirectoryStorage, SOPInstanceUID="1.2")
        index.save_as(tmp_path / "DICOMDIR", enforce_file_format=True, implicit_vr=True)
        np.testing.assert_array_equal(read_images(tmp_path / "DICOMDIR"), VALUES)
    np.testing.assert_array_equal(read_images(tmp_path), VALUES)
    assert read_images(tmp_path, series="Scout").shape == (1, 9, 30)
    with pytest.raises(ValueError, match="listed twice"):
        read_images([tmp_path, tmp_path / "DICOM/PA1/ST1/SE2"])
    monkeypatch.setattr(folders, "MAX_NESTED_FILES", 10)
    with pytest.raises(ValueError, match="over 10 files"):
        read_images(tmp_path)
