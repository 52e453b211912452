"""The table of refused pairs in docs/limits.md and the source's compatibility checks agree."""

import ast
import re
from pathlib import Path

import diffho as dh

PACKAGES = ("geometry", "measurement", "observers", "phantoms", "reconstruction", "study")
# A refusal concerns two parts if it is in a function that compares parts, or is worded so.
COMPARING_FUNCTION = re.compile(
    r"_?check($|_)|operator|noiseless|_conditions|list_\w+_requirements"
)
PAIR_WORDING = re.compile(
    r"cannot be (combined|split)|cannot have|must both|takes no|has no photon"
    r"|needs (detector|the tube)"
)
# The first two cells of each row, abbreviated, and the messages that the row documents.
MESSAGES_BY_ROW = {
    "`FBP` | a scan with rows": r"^FBP is for a scan in 2-D",
    "`slice_thickness` | a scan in 2-D": r"for a scan with rows|in 2-D with FBP|needs a cone",
    "`HelicalFBP` | a `tilt`": r"is for an upright scan|HelicalFBP is for a ConeBeam with",
    "`HelicalFBP` | a half fan": r"HelicalFBP cannot weight|HelicalFBP needs geometry.angles",
    "`HuFDK` | a detector": r"HuFDK needs a flat",
    '`redundancy="parker"` | a full scan': r"short scan, but|fan angle|unbroken arc|centred det",
    "`row_filter` | a window for each view": r"row_filter must be the same",
    "`PWLS.field` | a `slice_thickness`": r"PWLS.field takes no",
    "a `tilt` | a detector": r"tilt needs detector",
    "a parallel beam | `mas`": r"A parallel beam has no",
    "`mas` | a `Spectrum`": r"mas needs the tube's output",
    "`hounsfield` value | `QuantumNoise`": r"needs an energy",
    "clutter without `materials` | a change": r"does not follow the energy",
    "an `output` | a measurement": r"basis materials|undoes beam hardening|reconstruction's output",
    "`Fourier` | several energy channels": r"Fourier observer reads one image",
    "`charge_sharing` | `blur`": r"combined with a counter's charge_sharing",
    "`DualEnergy` | a beam with": r"cannot have several thresholds",
    "`DualEnergy` | beams that differ": r"low and high must both",
    "`AffineNoise` | any dose": r"has no photon count",
    "`LinearReconstruction` | `devices`": r"cannot be split by views",
}
# Refusals of sizes and values, which other values of the same two parts would satisfy.
VALUE_MESSAGES = (
    r"got shape|must have one value|values for|must be \{ndim\}-D|too wide|source's circle"
    r"|lies outside|not linear|from concrete values|cannot tell the basis|takes no material"
    r"|A mask.s values"
)


def extract_message(node):
    """The first string in a `raise` or a yielded requirement, with its placeholders."""
    for child in ast.walk(node):
        if isinstance(child, ast.JoinedStr):
            return "".join(
                x.value if isinstance(x, ast.Constant) else f"{{{ast.unparse(x.value)}}}"
                for x in child.values
            )
        if isinstance(child, ast.Constant) and isinstance(child.value, str):
            return child.value
    return ""


def collect_pair_messages():
    root = Path(dh.__file__).parent
    for path in sorted(path for name in PACKAGES for path in (root / name).rglob("*.py")):
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        for function in (node for node in nodes if isinstance(node, ast.FunctionDef)):
            for node in ast.walk(function):
                if isinstance(node, ast.Yield) and isinstance(node.value, ast.Tuple):
                    node = node.value.elts[-1]
                elif not isinstance(node, ast.Raise):
                    continue
                message = extract_message(node)
                if message and (
                    COMPARING_FUNCTION.match(function.name) or PAIR_WORDING.search(message)
                ):
                    yield message


def read_table_rows():
    text = (Path(__file__).parents[1] / "docs" / "limits.md").read_text(encoding="utf-8")
    section = text.split("## Pairs that are refused")[1].split("\n## ")[0]
    return [line for line in section.splitlines() if line.startswith("| ")][1:]


def test_every_refusal_of_a_pair_has_a_row():
    """A new refusal needs a row, in the table and in MESSAGES_BY_ROW, or a value pattern."""
    classified = re.compile("|".join([*MESSAGES_BY_ROW.values(), VALUE_MESSAGES]))
    assert [message for message in collect_pair_messages() if not classified.search(message)] == []


def test_every_row_has_a_refusal():
    rows, messages = read_table_rows(), list(collect_pair_messages())
    assert len(rows) == len(MESSAGES_BY_ROW)
    for cells, pattern in MESSAGES_BY_ROW.items():
        assert sum(cells in row for row in rows) == 1, cells
        assert any(re.search(pattern, message) for message in messages), cells
