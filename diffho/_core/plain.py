"""Parts as plain data: the dicts, lists, numbers and strings that TOML and JSON hold."""

import base64
import dataclasses
import zlib
from typing import Any

import jax
import numpy as np

from .parts import Part

# The version of what files hold. `io.migrations` converts every earlier one.
FORMAT = 3
# Arrays with more elements than this are packed, since text would be slow and unreadable.
LONGEST_LIST = 20_000


def pack(array: np.ndarray) -> dict[str, list[int] | str]:
    data = base64.b64encode(zlib.compress(array.astype("<f8").tobytes(), 1)).decode()
    return {"shape": list(array.shape), "packed": data}


def to_plain(value: object) -> Any:
    """Each part becomes a dict of its set fields and its `type`. Code is only named."""
    if isinstance(value, Part):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        fields |= dict.fromkeys(value.implied())
        given = {name: to_plain(item) for name, item in fields.items() if item is not None}
        return {"type": type(value).__name__} | given
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return pack(np.asarray(value)) if value.size > LONGEST_LIST else np.asarray(value).tolist()
    if isinstance(value, tuple | list):
        return [to_plain(item) for item in value]
    if isinstance(value, dict):
        return {name: to_plain(item) for name, item in value.items()}
    if value is None or isinstance(value, str | int | float):
        return value
    return getattr(value, "__qualname__", type(value).__name__)


def versioned(part: Part) -> dict[str, Any]:
    """`to_plain`, with the format, and with the precision if it is not the default."""
    single = jax.tree.leaves(part)[0].dtype == np.float32
    return {"format": FORMAT} | to_plain(part) | ({"dtype": "float32"} if single else {})
