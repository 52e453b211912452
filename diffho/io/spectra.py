"""X-ray spectra from text files."""

import csv
import os
import re
from pathlib import Path
from typing import Literal

import numpy as np

from .._core.fields import Choice
from ..measurement.spectra import Spectrum
from .columns import Table, parse_columns

MAX_CHARACTERS = 5_000_000
# "E/keV" labels the energies, and says nothing of the photons.
_ENERGY_LABEL = re.compile(r"(\be|[eé\ufffd]nerg\w*|\bh[νv])\s*/\s*kev", re.IGNORECASE)
# The hyphen, the dashes, the minus signs, and a dash that was not saved as UTF-8.
_MINUS = "[-\u2010-\u2015\u2212\u207b\ufffd]"
# "photons/keV", "1/(cm² keV)", "per keV", "dN/dE", and "keV^-1" however it is typeset.
_PER_KEV = re.compile(
    r"/\s*([(\[][^)\]]{0,30})?kev|(?<![a-z])per[ _-]?(kev|unit energy)|\bd\w{1,3}/de\b"
    rf"|kev[)\]]?( ?(\^|\*\*|\$\^|<sup>)[({{]?| )?{_MINUS}[1¹](?!\w|\.\d| ?[km]ev)",
    re.IGNORECASE,
)
_PHOTONS_FIRST = re.compile(
    r'[#" ]*(photons|fluence|counts|intensity|weight)[^,;\t]*[,;\t][" ]*(energy|kev)', re.IGNORECASE
)


def read_spectrum(
    path: str | os.PathLike[str],
    *,
    decimal: Literal[".", ","] | None = None,
    per_kev: bool | None = None,
) -> Spectrum:
    """A spectrum from two columns: each bin's centre in keV, and its photons.

    If `per_kev`, the second column is a density, and is multiplied by the bins' widths. By
    default that is so if the header says it, as SpekPy's does. `decimal` is needed only where
    the file leaves the mark in doubt.
    """
    Choice((None, ".", ",")).convert(decimal, "decimal")
    Choice((None, True, False)).convert(per_kev, "per_kev")
    # Only titles can hold letters that are not ASCII, so it is harmless to misread them.
    with Path(path).expanduser().open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(MAX_CHARACTERS + 1)
    try:
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"it is over {MAX_CHARACTERS / 1e6:.0f} MB. Use wider energy bins.")
        if "\0" in text:
            raise ValueError("it is UTF-16, or not text. Save it as CSV in UTF-8.")
        return _spectrum(parse_columns(text, decimal), per_kev)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from error


def _spectrum(table: Table, per_kev: bool | None) -> Spectrum:
    header, rows = "\n".join(table.header), table.rows
    # SpekPy's third column is the characteristic lines' part of its second.
    is_spekpy = "exported_spectrum" in header and table.values.shape[1] == 3
    if table.values.shape[1] != 2 and not is_spekpy:
        raise rows[0].error(
            f"it has {table.values.shape[1]} columns. Keep only energy and photons; if commas are "
            "decimal marks, separate the two with a semicolon."
        )
    if (unit := re.search(r"(?<![a-z])(M?eV)\b", header, re.I)) and "kev" not in header.lower():
        raise ValueError(f"its header gives energies in {unit[1]}. Convert them to keV.")
    if table.header and _PHOTONS_FIRST.match(table.header[-1]):
        raise ValueError(f"its header {table.header[-1]!r} has energy second. Swap the columns.")
    energies, fluence = table.values.T[:2]
    for index in np.flatnonzero((energies < 0) | (fluence < 0))[:1]:
        raise rows[index].error("a value is negative. Correct it, or set it to 0.")
    order = 1 if energies[-1] >= energies[0] else -1
    for index in np.flatnonzero(np.diff(energies) * order <= 0)[:1]:
        raise rows[index + 1].error(
            f"the energy {energies[index + 1]:g} is repeated or out of order. Put energies in the "
            "first column, sorted, each once."
        )
    energies, fluence = energies[::order], fluence[::order]
    if per_kev is None:
        per_kev = bool(_PER_KEV.search(_ENERGY_LABEL.sub("", header)))
    if per_kev and len(energies) > 1:
        fluence = fluence * np.gradient(energies)
    return Spectrum(energies, fluence)
