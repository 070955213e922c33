"""Reads from a compiled kernel what the driver would check at its launch."""

import math
import struct
from dataclasses import dataclass

_SIZED_FORMAT = 4
_MOST_THREADS, _PARAMETER = 0x05, 0x17


@dataclass(frozen=True)
class Signature:
    parameter_bytes: list
    most_threads: int
    static_shared_bytes: int


def _sections(binary):
    """The offset and size of each ELF section, by name."""
    (table,) = struct.unpack_from("<Q", binary, 0x28)
    step, count, names = struct.unpack_from("<3H", binary, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", binary, table + index * step) for index in range(count)]
    text = binary[headers[names][1] :]
    return {text[name : text.index(0, name)].decode(): (offset, size) for name, offset, size in headers}


def signature(binary, entry, arch):
    sections = _sections(binary)
    at, size = sections[f".nv.info.{entry}"]
    end, parameters, most_threads = at + size, {}, 1024
    while at < end:
        form, attribute, length = struct.unpack_from("<BBH", binary, at)
        if attribute == _PARAMETER:
            ordinal, flags = struct.unpack_from("<4xH2xI", binary, at + 4)
            parameters[ordinal] = flags >> 18
        elif attribute == _MOST_THREADS:
            most_threads = math.prod(struct.unpack_from("<3I", binary, at + 4))
        at += 4 + (length if form == _SIZED_FORMAT else 0)
    reserved = 1024 if arch >= 90 else 0  # the driver's own, which these binaries count in
    shared = sections.get(f".nv.shared.{entry}", (0, 0))[1]
    return Signature([parameters[i] for i in range(len(parameters))], most_threads, max(0, shared - reserved))
