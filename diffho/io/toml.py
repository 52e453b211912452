"""Study files: TOML that mirrors `Study` name for name, and holds data only."""

import dataclasses
import json
import re
import tomllib
from pathlib import Path
from typing import Any

from .._core.fields import meaning
from .._core.files import PathLike, replacing
from .._core.parts import Part
from .._core.plain import FORMAT
from ..study import Study
from .parts import study_from_plain, study_to_plain

MAX_BYTES = 2**30
_COMMENT_COLUMN = 34


def _comment(part: Part, name: str) -> str:
    remark = f"; {remarks[name]}" if name in (remarks := part.remarks()) else ""
    return meaning(part.__dataclass_fields__[name]) + remark


def _value(value: object) -> str:
    # JSON's finite numbers, strings, booleans and lists are TOML's too.
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_value(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def _line(text: str, comment: str) -> str:
    return f"{text:<{_COMMENT_COLUMN - 2}}  # {comment}" if comment else text


def _table(part: Part, plain: dict[str, Any], path: str) -> list[str]:
    lines, tables = [], []
    if path:
        lines.append(f"type = {_value(plain['type'])}")
    for field in dataclasses.fields(part):
        name, value = field.name, getattr(part, field.name)
        inner, comment = f"{path}.{name}".lstrip("."), _comment(part, name)
        if isinstance(value, Part):
            tables += ["", _line(f"[{inner}]", comment), *_table(value, plain[name], inner)]
        elif isinstance(value, tuple) and value and isinstance(value[0], Part):
            for item, its_plain in zip(value, plain[name], strict=True):
                tables += ["", f"[[{inner}]]", *_table(item, its_plain, inner)]
        elif name in plain:
            lines.append(_line(f"{name} = {_value(plain[name])}", comment))
        elif comment:
            lines.append(_line(f"# {name} =", comment))
    return lines + tables


def to_toml(study: Study) -> str:
    """The text of a study file, with every field explained in a comment."""
    plain = study_to_plain(study)
    lines = ["# A diffho study. Fields that are commented out are optional.", f"format = {FORMAT}"]
    lines += [f"{key} = {_value(plain[key])}" for key in ("dtype", "windows") if key in plain]
    return "\n".join(lines + _table(study, plain, "")) + "\n"


def write_study(study: Study, path: PathLike) -> None:
    text = to_toml(study)
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def read_text(path: PathLike) -> str:
    file = Path(path).expanduser()
    if file.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_BYTES / 2**30:.0f} GiB.")
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it with that encoding.") from None


def read_study(path: PathLike) -> Study:
    text = read_text(path)
    try:
        return study_from_plain(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        number = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1].strip()[:80] if number else ""
        hint = " Write decimals with a point." if re.search(r"=\s*-?\d+,\d", line) else ""
        raise ValueError(f"{path} is not valid TOML: {error}: {line!r}.{hint}") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply to be a study.") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
