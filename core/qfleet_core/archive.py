"""The one stored format: tensors and JSON in a safetensors file, versioned and checksummed."""

import json
import zlib
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from qfleet_core.errors import BadInputError
from qfleet_core.spec import Array

FORMAT = 2


class DamagedFileError(BadInputError):
    """A stored file is not what was written."""


def _checksum(description: str, tensors: dict[str, Array]) -> str:
    checksum = zlib.crc32(description.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {tensor.shape}".encode(), checksum)
        checksum = zlib.crc32(tensor.reshape(-1).view(np.uint8).data, checksum)
    return f"{checksum:08x}"


def pack(description: dict[str, Any], tensors: dict[str, Array]) -> bytes:
    tensors = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    text = json.dumps(description)
    header = {"format": str(FORMAT), "qfleet": text, "crc32": _checksum(text, tensors)}
    return safetensors.numpy.save(tensors, metadata=header)


def unpack(data: bytes, name: str) -> tuple[dict[str, Any], dict[str, Array]]:
    """The description and tensors in `data`. Errors call the file `name`."""
    try:
        tensors = safetensors.numpy.load(data)
        # The library reads metadata only from a path. It follows the 8-byte header length.
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
        version, text, checksum = int(header["format"]), header["qfleet"], header["crc32"]
    except (SafetensorError, KeyError, ValueError) as error:
        raise DamagedFileError(f"{name} is damaged, or is not a qfleet file: {error}") from None
    if version > FORMAT:
        raise BadInputError(
            f"{name} has format {version}, and this qfleet reads up to {FORMAT}. Upgrade qfleet."
        )
    if checksum != _checksum(text, tensors):
        raise DamagedFileError(f"{name} is damaged: its checksum does not match.")
    return json.loads(text), tensors
