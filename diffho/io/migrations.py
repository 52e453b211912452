"""Conversion of plain data from earlier file formats to the current one.

A stored study keeps its figures, with one exception: a value that is outside its field's limits
and has no equivalent inside them is replaced. A warning reports each change that needs review.
Malformed data pass through unchanged, for the constructors to refuse.
"""

import math
import warnings
from typing import TYPE_CHECKING, Any

from .._core import paths
from .._core.fields import SCALAR, Quantity, Setting
from ..measurement import TubeSpectrum
from ..measurement.detectors import MAX_SENSOR_THICKNESS, AbstractDetector
from ..observers import EyeFilter
from ..observers.eye import MIN_VIEWING_DISTANCE
from ..phantoms.material_names import explain_ambiguous_formula, make_formula_explicit
from ..phantoms.materials import NAMED, Material, MaterialNames, is_formula
from ..reconstruction.fbp import DEFAULT_ROW_FILTER_REACH
from ..study import Study

if TYPE_CHECKING:
    import xarray as xr

Table = dict[str, Any]


def _is_finite_number(value: object) -> bool:
    return type(value) in (int, float) and math.isfinite(value)  # type: ignore[arg-type]


def _warn_about_change(path: str, stored: object, migrated: object, reason: str) -> None:
    warnings.warn(f"The stored {path} = {stored!r} is read as {migrated!r}: {reason}", stacklevel=1)


def _migrate_material_name(name: Any, path: str) -> Any:
    """Before format 3, names ignored case, and any other text that parsed was a formula."""
    if isinstance(name, list):
        return [_migrate_material_name(item, f"{path}[{i}]") for i, item in enumerate(name)]
    if not isinstance(name, str) or not is_formula(name):
        return name
    if name.lower() in NAMED:
        migrated = name.lower()
    elif explain_ambiguous_formula(name):
        migrated = make_formula_explicit(name)
    else:
        return name
    reason = "that is what it meant in this file's format, and may not be the intended material."
    _warn_about_change(path, name, migrated, reason)
    return migrated


def _migrate_to_limits(value: Any, rule: Quantity, path: str) -> Any:
    """Before format 3, fields had no limits."""
    minimum, maximum = rule.minimum or 0, rule.maximum or math.inf
    if not _is_finite_number(value) or minimum <= abs(value) <= maximum:
        return value
    if rule.unit == "rad":
        return math.remainder(value, 2 * math.pi)
    # A density above the limit is in kg/m³ or mg/mL.
    magnitude = abs(value) / 1000 if rule.unit == "g/cm³" else abs(value)
    migrated = math.copysign(min(max(magnitude, minimum), maximum), value)
    _warn_about_change(path, value, migrated, f"it must now be {rule.describe_limits()}.")
    return migrated


def migrate_value(value: Any, rule: object, path: str, version: int) -> Any:
    """The current form of the value that a field with `rule` held in format `version`."""
    if version >= 3:
        return value
    if isinstance(rule, Quantity | Setting):
        limits = rule.as_quantity() if isinstance(rule, Setting) else rule
        return _migrate_to_limits(value, limits, path)
    if isinstance(rule, MaterialNames) or getattr(rule, "kinds", None) == (Material,):
        return _migrate_material_name(value, path)
    return value


def _migrate_eye_filter(table: Table) -> Table:
    """Only viewing_distance/display_scale matters, so scaling both keeps the response."""
    distance, scale = table.get("viewing_distance"), table.get("display_scale", 1.0)
    if not all(map(_is_finite_number, (distance, scale))):
        return table
    if not 0 < table["viewing_distance"] < MIN_VIEWING_DISTANCE:
        return table
    scale *= MIN_VIEWING_DISTANCE / table["viewing_distance"]
    return table | {"viewing_distance": MIN_VIEWING_DISTANCE, "display_scale": scale}


def _migrate_sensor(table: Table, path: str) -> Table:
    sensor = table.get("sensor")
    if not isinstance(sensor, dict) or "thickness" not in sensor:
        return table
    rule = Quantity("mm", "non-negative", SCALAR, maximum=MAX_SENSOR_THICKNESS)
    thickness = _migrate_to_limits(sensor["thickness"], rule, f"{path}.sensor.thickness")
    return table | {"sensor": sensor | {"thickness": thickness}}


def migrate_table(table: Table, kind: type, path: str, version: int) -> Table:
    """The current form of the fields that a part of class `kind` had in format `version`."""
    if version < 2 and kind is TubeSpectrum:
        # A tube without `filters` was unfiltered.
        table = {"filters": []} | table
    if version >= 3:
        return table
    if table.get("redundancy") == "parker":
        # It was an alias.
        table = table | {"redundancy": "auto"}
    if "row_filter" in table:
        # The default reach cut any kernel, however long.
        table = {"row_filter_reach": DEFAULT_ROW_FILTER_REACH} | table
    if kind is EyeFilter:
        return _migrate_eye_filter(table)
    return _migrate_sensor(table, path) if issubclass(kind, AbstractDetector) else table


def migrate_parameters(parameters: Table, study: Study, version: int) -> Table:
    """An optimum's values by path, migrated as the same fields of its `study` are."""
    return {
        path: migrate_value(value, paths.rule_at(study, path), path, version)
        for path, value in parameters.items()
    }


def warn_about_sweep_labels(dataset: "xr.Dataset", version: int) -> None:
    """A sweep's labels stay as stored, since users select by them."""
    if version >= 3:
        return
    for name, labels in dataset.coords.items():
        if labels.dtype.kind in "OU" and any("parker" in str(x) for x in labels.to_numpy().flat):
            warnings.warn(
                f"The stored sweep's {name} has the label 'parker'. In format {version} that meant "
                "redundancy='auto', so its figures are not those of Parker's weights.",
                stacklevel=1,
            )
