import numpy as np
import pytest

from diffho.io import read_spectrum

ENERGIES, FLUENCE = [20.5, 30.0, 40.0], [1.25, 3000.0, 0.0]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "spectre d'été.CSV"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_spectrum(path, **options)

    return read


@pytest.mark.parametrize(
    "content",
    [
        "20.5,1.25\n30,3000\n40,0",
        "\ufeff20.5, 1.25\r\n30, 3e3\r\n40, 0\r\n",
        "20.5 1.25\r  30    3000\r40 0\r",
        "80 kVp tube\t\n\nkeV\tphotons\n20,5\t1,25\t\n30\t3000\t\n\t\t\n40\t0\t\n",
        "sep=;\nkVp;80\nÉnergie;photons;;\n20,5;1,25;;\n30;3,00E+03;;\n40;0;;\n;;;\n",
        "Énergie;µ\n20,5;1,25\n30;3.000,0\n40;0\n".encode("cp1252"),
        '"keV","photons"\n"20,5","1,25"\n"30","3000"\n"40","0"\n',
        '20.5,1.25\n30,"3,000"\n40,0\n',
        '"# a, b",\n,20.5,1.25 # first\n# 25,7\n,30,3000\n,40,0\n',
        "80 kVp\n20.5\t1.25\n30\t3000\n40\t0\n",
        "40 0\n30 3000\n20,5 1,25\n",
        "Tube voltage,80\n20.5,1.25\n30,3000\n40,0",
        "kVp 80\n20.5 1.25\n30 3000\n40 0",
        "Filter;2,5;mm Al\n20,5;1,25\n30;3000\n40;0",
        "3\n20.5,1.25\n30,3000\n40,0\n",
        "\n3\n2.05e+01,1.25e+00\n3.0e+01,3.0e+03\n4.0e+01,0.0e+00\n7.000000e+00",
        "Tube 1;\n3;\n20,5;1,25\n30;3000\n40;0\n7;\n",
        "energy,share\n-,-\n20.5,1.25\n30,3000\n40,0",
    ],
)
def test_files_as_people_save_them(read, content):
    spectrum = read(content)
    np.testing.assert_array_equal(spectrum.energies, ENERGIES)
    np.testing.assert_array_equal(spectrum.fluence, FLUENCE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("20,1\n30,n/a\n40,2", "line 2.*'n/a' is not a number"),
        ("keV,n\n2O,1\n30,1\n40,2", "line 2.*'2O' is not a number"),
        ("keV,n\n20,\n30,1\n40,2", "line 2.*missing"),
        ("20,1\n#N/A,#N/A\n40,2", "line 2.*not a number"),
        ("#N/A,#N/A\n30,1\n40,2", "line 1.*not a number"),
        ("20,x,note\n30,1\n40,2", "line 1.*'x'"),
        ("4\n20,1\n30,1\n7.0", "line 1.*counts the rows, there are 2"),
        ("20,1\n30,1\n40", "line 3.*missing"),
        ("keV,n\n2,\n30,1\n40,2", "line 2.*missing"),
        ("keV,n\nabout 20,1\n30,1\n40,2", "line 2.*'about 20'"),
        ("keV\tn\nabout 20\t1\n30\t1\n40\t2", "line 2.*'about'"),
        ("nan,5\n30,1\n40,2", "line 1.*'nan'"),
        ("l0,5\n30,1\n40,2", "line 1.*'l0'"),
        ("20keV,5\n30,1\n40,2", "line 1.*'20keV'"),
        ("photons,keV\n50,20\n40,30", "Swap"),
        ("20,1\n30,2\nTotal,3", "line 3.*'Total'"),
        ("20,1\n30,nan\n40,1", "line 2.*'nan'"),
        ("20,1\n30,1e999", "line 2.*out of range"),
        ("20,1\n30,2,5\n40,2", "line 2.*3 values"),
        ("20,5,1,25\n30,5,2,5", "line 1.*4 columns"),
        ("20,5;1,5\n30;2.5\n40;2,5", "line 2.*'2.5'.*decimal mark"),
        ("20;987\n30;1,234", "line 2.*'1,234' could be 1234 or 1.234.*decimal="),
        ("20\t987\n30\t1.234", "line 2.*could be"),
        ("20,1\n30,-2", "line 2.*negative"),
        ("1,20\n5,30\n2,40", "line 3.*out of order"),
        ("E (MeV),n\n2,1\n6,1", "MeV"),
        ("20000,1\n30000,1", "eV"),
        ("20,0\n30,0", "empty"),
        ("20 keV;1\n30 keV;2", "line 2.*two numbers"),
        ("", "two numbers"),
        ("20,1\n30,2".encode("utf-16"), "UTF-16"),
        pytest.param("1," * 3_000_000, "over 5 MB", id="huge"),
    ],
)
def test_doubtful_files_are_refused(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_marks_that_could_separate_thousands(read):
    assert read("20;987\n30;1,234", decimal=",").fluence[1] == 1.234
    assert read("20;987\n30;1,234", decimal=".").fluence[1] == 1234
    assert read("20,000;1,234\n30,000;5,678").fluence[0] == 1.234
    assert read("20 1.234\n30 5.678").fluence[0] == 1.234


def test_densities_become_photons_per_bin(read):
    rows = "10,1\n12,1\n16,1\n"
    np.testing.assert_array_equal(read("keV,photons/keV\n" + rows).fluence, [2, 3, 4])
    np.testing.assert_array_equal(read(rows, per_kev=True).fluence, [2, 3, 4])
    for header in ("keV,photons\n", "E/keV,photons\n", "Energy / keV;N\n"):
        np.testing.assert_array_equal(read(header + rows).fluence, [1, 1, 1])


@pytest.mark.parametrize(
    "unit",
    [
        *("keV–1", "keV−1", "keV‑1", "keV⁻¹", "keV^-1", "keV^(−1)", "keV$^{-1}$", "keV -1"),
        *("(mm-2 keV-1 mAs-1)", "keV<sup>-1</sup>", "per_keV", "/[cm² keV]", "dN/dE"),
    ],
)
def test_every_way_to_write_per_kev(read, unit):
    content = f"Energy,Photons {unit}\n10,1\n12,1\n16,1\n"
    np.testing.assert_array_equal(read(content).fluence, [2, 3, 4])


def test_dashes_and_slashes_that_do_and_do_not_mean_per_kev(read):
    rows = "\n10;1\n12;1\n16;1\n"
    np.testing.assert_array_equal(
        read(f"E;Photons keV–1{rows}".encode("cp1252")).fluence, [2, 3, 4]
    )
    for header in ("10 keV–150 keV", "1 keV–1 MeV", "Energie/keV;N", "Énergie / keV;N"):
        np.testing.assert_array_equal(read(header + rows).fluence, [1, 1, 1])


# SpekPy leaves its data files open.
@pytest.mark.filterwarnings("ignore")
def test_spekpys_own_export(tmp_path):
    tube = pytest.importorskip("spekpy").Spek(kvp=80, th=12, dk=2).filter("Al", 2.5)
    tube.export_spectrum(str(tmp_path / "tube.txt"))
    spectrum = read_spectrum(tmp_path / "tube.txt")
    assert spectrum.fluence.sum() == pytest.approx(tube.get_flu(), rel=1e-7)
    assert spectrum.mean_energy() == pytest.approx(tube.get_emean(), rel=1e-7)


def test_published_mean_energy(external_data):
    spectrum = read_spectrum(external_data / "spectrum_80kvp.csv")
    assert spectrum.mean_energy() == pytest.approx(42.93, abs=0.005)
