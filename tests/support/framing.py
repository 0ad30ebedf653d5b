"""Writers for the two binary record formats."""

import struct

MAGIC = struct.pack("<I", 0xCED7230A)


def tfrecord(data):
    """With zeros for the checksums."""
    return struct.pack("<QI", len(data), 0) + data + bytes(4)


def recordio(data, flag=0):
    return MAGIC + struct.pack("<I", flag << 29 | len(data)) + data + bytes(-len(data) % 4)
