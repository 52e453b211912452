"""Materials and their attenuation against energy, from xraydb's copy of the Elam tables."""

import dataclasses
import functools
import warnings
from dataclasses import MISSING
from types import ModuleType
from typing import Any, Self, TypeVar, final

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from .._core.arrays import Scalar, namespace, on_host, to_device
from .._core.fields import Choice, Component, _field, quantity, suggestion
from .._core.parts import Part
from .._core.programs import compiled
from .material_names import ABBREVIATIONS, explain_ambiguous_formula, make_formula_explicit

Energies = TypeVar("Energies", np.ndarray, Array)

# The range, in keV, over which the tables hold.
LOWEST_ENERGY, HIGHEST_ENERGY = 0.5, 800.0
ENERGY_RANGE = f"must lie between {LOWEST_ENERGY:g} and {HIGHEST_ENERGY:g} keV"
ELECTRON_ENERGY = 510.999
# In g/cm³. Osmium, the densest element, has 22.6.
MAX_DENSITY = 23.0

# Tissues are ICRU's, as elements and their percentages by mass.
_ADIPOSE = "H 11.4 C 59.8 N 0.7 O 27.8 Na 0.1 S 0.1 Cl 0.1"
_GLANDULAR = "H 10.6 C 33.2 N 3.0 O 52.7 Na 0.1 P 0.1 S 0.2 Cl 0.1"
# Hammerstein's, which tables of glandular dose use. Their ash is taken as phosphorus.
_HAMMERSTEIN_ADIPOSE = "H 11.2 C 61.9 N 1.7 O 25.1 P 0.1"
_HAMMERSTEIN_GLANDULAR = "H 10.2 C 18.4 N 3.2 O 67.7 P 0.5"
# Each name's density in g/cm³ (None for the element's own), and its formula or percentages.
NAMED: dict[str, tuple[float | None, str]] = {
    "adipose": (0.95, _ADIPOSE),
    "glandular": (1.02, _GLANDULAR),
    "breast": (2 / (1 / 0.95 + 1 / 1.02), f"{_ADIPOSE} {_GLANDULAR}"),
    "hammerstein adipose": (0.93, _HAMMERSTEIN_ADIPOSE),
    "hammerstein glandular": (1.04, _HAMMERSTEIN_GLANDULAR),
    "hammerstein breast": (
        2 / (1 / 0.93 + 1 / 1.04),
        f"{_HAMMERSTEIN_ADIPOSE} {_HAMMERSTEIN_GLANDULAR}",
    ),
    "muscle": (1.05, "H 10.2 C 14.3 N 3.4 O 71.0 Na 0.1 P 0.2 S 0.3 Cl 0.1 K 0.4"),
    "blood": (1.06, "H 10.2 C 11.0 N 3.3 O 74.5 Na 0.1 P 0.1 S 0.2 Cl 0.3 K 0.2 Fe 0.1"),
    "bone": (1.92, "H 3.4 C 15.5 N 4.2 O 43.5 Na 0.1 Mg 0.2 P 10.3 S 0.3 Ca 22.5"),
    "air": (0.001205, "C 0.0124 N 75.5267 O 23.1781 Ar 1.2827"),
    "water": (1.0, "H2O"),
    "hydroxyapatite": (3.16, "Ca5(PO4)3OH"),
    "calcium oxalate": (2.12, "CaC2O4(H2O)"),
    "pmma": (1.18, "C5H8O2"),
    "teflon": (2.2, "C2F4"),
    "polycarbonate": (1.2, "C16H14O3"),
    "polyethylene": (0.94, "C2H4"),
    "polypropylene": (0.9, "C3H6"),
    "polystyrene": (1.06, "C8H8"),
    "polyvinyl chloride": (1.4, "C2H3Cl"),
    "cesium iodide": (4.51, "CsI"),
    "cadmium telluride": (5.85, "CdTe"),
    "aluminium": (None, "Al"),
    "aluminum": (None, "Al"),
    "beryllium": (None, "Be"),
    "calcium": (None, "Ca"),
    "copper": (None, "Cu"),
    "gadolinium": (None, "Gd"),
    "iodine": (None, "I"),
    "lead": (None, "Pb"),
    "molybdenum": (None, "Mo"),
    "rhodium": (None, "Rh"),
    "silicon": (None, "Si"),
    "silver": (None, "Ag"),
    "tin": (None, "Sn"),
    "titanium": (None, "Ti"),
    "tungsten": (None, "W"),
}
# The glandular tissue in each material that has any, and its share of the mass.
GLANDULAR_PARTS = {
    "glandular": ("glandular", 1.0),
    "breast": ("glandular", 0.5),
    "hammerstein glandular": ("hammerstein glandular", 1.0),
    "hammerstein breast": ("hammerstein glandular", 0.5),
}


@functools.cache
def _xraydb() -> ModuleType:
    # Its import changes the whole process's warning filters.
    with warnings.catch_warnings():
        import xraydb
    return xraydb


@functools.cache
def mass_fractions(name: str) -> dict[str, float]:
    """Each element's share of the mass of a named material or a formula."""
    xraydb = _xraydb()
    masses: dict[str, float] = {}
    if name in NAMED and " " in NAMED[name][1]:
        words = NAMED[name][1].split()
        for element, percentage in zip(words[::2], words[1::2], strict=True):
            masses[element] = masses.get(element, 0) + float(percentage)
    else:
        atoms = xraydb.chemparse(NAMED[name][1] if name in NAMED else name)
        masses = {element: n * xraydb.atomic_mass(element) for element, n in atoms.items() if n}
    if not masses or max(map(xraydb.atomic_number, masses)) > 98:
        raise ValueError(f"{name!r} must hold elements from hydrogen to californium.")
    return {element: mass / sum(masses.values()) for element, mass in masses.items()}


@functools.cache
def absorption_edges(name: str) -> tuple[float, ...]:
    """The energies, in keV, at which a material's attenuation jumps."""
    xraydb = _xraydb()
    edges = (edge for atom in mass_fractions(name) for edge in xraydb.xray_edges(atom).values())
    return tuple(sorted({e.energy / 1000 for e in edges if e.energy / 1000 > 2 * LOWEST_ENERGY}))


def _compton_transfer(energies: np.ndarray) -> np.ndarray:
    """The mean share of a photon's energy that a free electron takes, by Klein and Nishina."""
    cos, weights = np.polynomial.legendre.leggauss(32)
    kept = 1 / (1 + energies[:, None] / ELECTRON_ENERGY * (1 - cos))
    chance = weights * kept**2 * (kept + 1 / kept - 1 + cos**2)
    return (chance * (1 - kept)).sum(1) / chance.sum(1)


@functools.cache
def log_attenuation(name: str, kind: str) -> tuple[np.ndarray, np.ndarray]:
    """log(keV) and log(1/mm at 1 g/cm³), for one of xraydb's kinds of process or "transfer"."""
    xraydb = _xraydb()
    # Listed edges lie within 5e-5 of the tables' jumps, so a node on each side keeps them sharp.
    sides = np.outer(absorption_edges(name), [1 - 1e-4, 1 + 1e-4]).ravel()
    nodes = np.geomspace(LOWEST_ENERGY, HIGHEST_ENERGY, 2048)
    energies = np.unique(np.concatenate([nodes, sides]).astype(np.float32)).astype(float)
    weights: dict[str, float | np.ndarray] = {kind: 1}
    if kind == "transfer":
        weights = {"photo": 1, "incoh": _compton_transfer(energies)}
    values = sum(
        fraction * weight * xraydb.mu_elam(element, 1000 * energies, process)
        for element, fraction in mass_fractions(name).items()
        for process, weight in weights.items()
    )
    return np.log(energies), np.log(values / 10)


def unit_attenuation(name: str, energies: Energies, *, transfer: bool = False) -> Energies:
    """Attenuation in 1/mm at 1 g/cm³, or with `transfer` the part that is given to electrons."""
    xp = namespace(energies)
    table = log_attenuation(name, "transfer" if transfer else "total")
    nodes, values = (x.astype(energies.dtype) for x in table)
    at = xp.log(xp.clip(energies, LOWEST_ENERGY, HIGHEST_ENERGY))
    # Counting compiles far sooner than a search, and there are few energies.
    below = (at[..., None] >= nodes[1:-1]).sum(-1)
    slopes = np.diff(values) / np.maximum(np.diff(nodes), 1e-7)
    node, value, slope = xp.asarray(np.stack([nodes[:-1], values[:-1], slopes]))[:, below]
    return xp.exp(value + slope * (at - node))


def tabulated(energies: Energies) -> Energies:
    return (energies >= LOWEST_ENERGY) & (energies <= HIGHEST_ENERGY)


def as_energies(energies: ArrayLike, dtype: DTypeLike) -> Array:
    """`energies` as an array; those outside the tables raise, or become NaN under a trace."""
    array = to_device(energies, dtype)
    if (known := on_host(array)) is None:
        return jnp.where(tabulated(array), array, jnp.nan)
    if not np.all(tabulated(known)):
        raise ValueError(f"Energies {ENERGY_RANGE}; got {known}.")
    return array


def _usual_density(name: str) -> float | None:
    density, formula = NAMED.get(name, (None, name))
    is_element = list(mass_fractions(name)) == [formula]
    return density or (_xraydb().atomic_density(formula) if is_element else None)


def is_formula(text: str) -> bool:
    try:
        return text not in NAMED and bool(mass_fractions(text))
    except ValueError:
        return False


def _resolve_name(value: object, label: str) -> str:
    """The key of `NAMED` or the formula that `value` stands for."""
    if not isinstance(value, str):
        raise ValueError(f"{label} must be a name or a chemical formula; got {value!r}.")
    folded = value.lower()
    if value in (folded, value.upper()) and folded in ABBREVIATIONS:
        return ABBREVIATIONS[folded]
    # Case matters in a formula: "TiN" is a nitride, and "Tin" and "TIN" are the element.
    if folded in NAMED and (value.isupper() or not is_formula(value)):
        return folded
    if not is_formula(value):
        raise ValueError(
            f"Unknown material {value!r}: it is neither a name nor a chemical formula of "
            f"tabulated elements. {suggestion(folded, NAMED)}"
        )
    if reason := explain_ambiguous_formula(value):
        raise ValueError(
            f"Ambiguous material {value!r}: {reason}. As a formula it would consist of "
            f"{_list_elements(value)}; if that is intended, write "
            f"{make_formula_explicit(value)!r}. Otherwise give the material's chemical formula, "
            "such as 'C8H8' or 'CsI', with its density."
        )
    return value


def _list_elements(formula: str) -> str:
    return ", ".join(_xraydb().atomic_name(element) for element in mass_fractions(formula))


@dataclasses.dataclass(frozen=True)
class MaterialNames(Choice):
    """The name or formula of one material or, if `many`, of each of several."""

    options: tuple[str, ...] = tuple(NAMED)
    many: bool = False

    def convert(self, value: object, label: str) -> str | tuple[str, ...]:
        if not self.many:
            return _resolve_name(value, label)
        if not isinstance(value, list | tuple) or not value:
            raise ValueError(f"{label} must be a list of materials' names; got {value!r}.")
        return tuple(_resolve_name(item, label) for item in value)


@final
class Material(Part):
    """A named material, an element's symbol, or a chemical formula with its density."""

    name: str = _field(MaterialNames(), "a name or a formula", MISSING, False)
    density: Scalar = quantity(
        "left out, the usual one", "g/cm³", "non-negative", maximum=MAX_DENSITY, default=None
    )

    def completed(self) -> dict[str, object]:
        if self.density is not None:
            return {}
        if (usual := _usual_density(self.name)) is None:
            raise ValueError(
                f"The formula {self.name!r} ({_list_elements(self.name)}) needs a density in "
                f"g/cm³: Material({self.name!r}, density=…)."
            )
        return {"density": to_device(usual, jnp.result_type(float))}

    def implied(self) -> tuple[str, ...]:
        usual = _usual_density(self.name)
        is_usual = usual is not None and np.asarray(self.density) == self.density.dtype.type(usual)
        return ("density",) if is_usual else ()

    def rebuilt(self, changes: dict[str, object]) -> Self:
        return super().rebuilt(({"density": None} if "name" in changes else {}) | changes)

    def attenuation(self, energies: ArrayLike) -> Float[Array, "*energy"]:
        """The linear attenuation coefficient in 1/mm, at energies in keV."""
        return _attenuation(self, as_energies(energies, self.density.dtype))


@compiled
def _attenuation(material: Material, energies: Array) -> Array:
    return material.density * unit_attenuation(material.name, energies)


class _MaterialOrName(Component):
    def convert(self, value: object, label: str) -> object:
        return super().convert(Material(value) if isinstance(value, str) else value, label)


def material_field(about: str, *, default: object = MISSING, kw_only: bool = False) -> Any:
    """Declare a `Material`, for which a name may be given."""
    return _field(_MaterialOrName((Material,), False), about, default, kw_only)
