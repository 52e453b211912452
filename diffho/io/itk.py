"""Reading through SimpleITK without letting it print."""

import contextlib
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from .stacks import optional

if TYPE_CHECKING:
    import SimpleITK

_REDIRECTING = threading.Lock()


@contextlib.contextmanager
def itk_reader(content: bytes, image_io: str) -> Iterator["SimpleITK.ImageFileReader"]:
    """A reader of `content`, which has read its header.

    ITK's C libraries write to the standard streams directly. What they say of a failure is more
    exact than ITK's exception, so it is captured and replaces it.
    """
    reader = optional("SimpleITK").ImageFileReader()
    reader.SetImageIO(image_io)
    with _REDIRECTING, tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        (path := Path(folder, "image.mha")).write_bytes(content)
        reader.SetFileName(str(path))
        sys.stdout.flush()
        sys.stderr.flush()
        saved = {stream: os.dup(stream) for stream in (1, 2)}
        try:
            for stream in saved:
                os.dup2(log.fileno(), stream)
            reader.ReadImageInformation()
            yield reader
        except RuntimeError as error:
            log.seek(0)
            said = log.read(300).decode(errors="replace") or str(error).split("ERROR: ")[-1]
            raise RuntimeError(said) from error
        finally:
            for stream, original in saved.items():
                os.dup2(original, stream)
                os.close(original)
