"""A bare `attenuation` under a spectrum: an effective value that holds for that beam alone."""

import re
from collections.abc import Collection

import jax.numpy as jnp

from .._core import paths
from ..measurement import AbstractMeasurement, Polyenergetic, Spectrum
from ..measurement.spectra import AbstractSpectrum
from ..phantoms import AbstractShape, Material
from ..phantoms.materials import unit_attenuation
from .task import Task

# The paths that change a beam's quality. `calibration` only scales its intensity.
_SPECTRUM_PATH = re.compile(r"measurement(\.low|\.high)?\.spectrum(?!\.calibration)")


def _get_sources(measurement: AbstractMeasurement) -> list[Polyenergetic]:
    """Its sources, or none if the whole measurement has a single energy."""
    sources = [x for x in measurement.sources().values() if isinstance(x, Polyenergetic)]
    return [] if len(sources) == 1 and _is_single_line(sources[0].spectrum) else sources


def _is_single_line(spectrum: AbstractSpectrum) -> bool:
    return isinstance(spectrum, Spectrum) and len(spectrum.energies) == 1


def _find_shapes(task: Task) -> dict[str, AbstractShape]:
    """The shapes that attenuate, by their paths within `task`."""
    return {
        path: node
        for path, node in paths.walk(task)
        if isinstance(node, AbstractShape) and not path.startswith("clutter")
    }


def resolve_attenuations(task: Task, measurement: AbstractMeasurement) -> Task:
    """`task`, with water in place of each bare attenuation whose energy dependence matters.

    The water has that attenuation at the beam's mean energy. Several channels would otherwise
    tell a constant attenuation from every real material. In one channel, a background must harden
    the beam if a water correction or any material responds to that.
    """
    if not (sources := _get_sources(measurement)):
        return task
    shapes, clutter = _find_shapes(task), task.clutter
    bare = {path: shape for path, shape in shapes.items() if shape.is_energy_independent}
    has_bare_clutter = clutter is not None and clutter.materials is None
    if measurement.num_channels == 1:
        has_materials = len(bare) < len(shapes) or (clutter is not None and not has_bare_clutter)
        if not (has_materials or sources[0].water_correction):
            return task
        bare = {path: shape for path, shape in bare.items() if path.startswith("background")}
        has_bare_clutter = False
    if not (bare or has_bare_clutter):
        return task
    mean_energy = jnp.stack([source.spectrum.mean_energy() for source in sources]).mean()
    density_per_attenuation = 1 / unit_attenuation("water", mean_energy)
    changes: dict[str, object] = {}
    for path, shape in bare.items():
        changes[f"{path}.attenuation"] = None
        changes[f"{path}.hounsfield"] = 1000 * density_per_attenuation * shape.peak()
    if has_bare_clutter:
        densities = (jnp.zeros_like(density_per_attenuation), density_per_attenuation)
        changes["clutter.materials"] = tuple(
            Material.unchecked(name="water", density=density) for density in densities
        )
    return paths.replace(task, changes, validate=False)


def check_spectrum_change(
    task: Task, measurement: AbstractMeasurement, changed_paths: Collection[str]
) -> None:
    """Raise if `changed_paths` change the spectrum and keep a value that held for the old one."""
    spectrum_paths = [path for path in changed_paths if _SPECTRUM_PATH.match(path)]
    if not spectrum_paths or not _get_sources(measurement):
        return
    hints = {
        f"task.{path}.attenuation": "Give the shape a material or a hounsfield value; read an "
        'image with units="HU" or "HU difference", or wrap its values in TissueVoxels.'
        for path, shape in _find_shapes(task).items()
        if shape.is_energy_independent
    }
    if task.clutter is not None and task.clutter.materials is None:
        hints["task.clutter.std"] = "Set task.clutter.materials, such as ('adipose', 'muscle')."
    for path, hint in hints.items():
        if not any(f"{path}.".startswith((f"{x}.", f"{x}[")) for x in changed_paths):
            raise ValueError(
                f"Cannot change {spectrum_paths[0]}: {path} is in 1/mm and does not follow the "
                f"energy, so it holds for one spectrum only. {hint}"
            )
