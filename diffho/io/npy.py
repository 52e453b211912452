"""NumPy's .npy and .npz files. Nothing is ever unpickled."""

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from .._core.fields import suggestion
from .stacks import (
    Image,
    ImageFileError,
    Stack,
    grey,
    reading,
    require_real,
    require_room,
    stack_shape,
)


def open_numpy(path: Path, key: str | None = None) -> Stack:
    is_archive = path.suffix.lower() == ".npz"
    with reading(path), path.open("rb") as file:
        if is_archive:
            archive = zipfile.ZipFile(file)
            names = [name.removesuffix(".npy") for name in archive.namelist()]
            if key is None and len(names) != 1:
                raise ImageFileError(f"{path} holds the arrays {names}. Pick one with key.")
            if (key := names[0] if key is None else key) not in names:
                raise ImageFileError(f"{path} has no array {key!r}. {suggestion(key, names)}")
        array = archive.open(f"{key}.npy") if is_archive else file
        first_version = npy.read_magic(array) == (1, 0)
        read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        stored, _, dtype = read_header(array)
    require_real(dtype, path)
    has_channels = len(stored) > 2 and stored[-1] in (1, 3, 4) and min(stored[-3:-1]) > 4
    channels = stored[-1:] if has_channels else ()
    shape = stack_shape(stored[:-1] if has_channels else stored)

    def load(indices: Sequence[int]) -> Iterator[Image]:
        with reading(path):
            if is_archive:
                require_room(path, stored, dtype.itemsize)
                with np.load(path) as archive:
                    values = archive[key]
            else:
                values = np.load(path, mmap_mode="r")
        images = values.reshape(*shape, *channels)
        return (grey(images[index], f"{path}, of shape {stored},") for index in indices)

    return Stack(str(path), shape, load)
