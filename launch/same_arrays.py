"""Usage: same_arrays.py REPLIQ CHECKPOINT COPY...

Checks that each copy has the checkpoint's arrays bit for bit, with a reader that is not repliq's.
The command REPLIQ only says which files a checkpoint has.
"""

import json
import mmap
import struct
import subprocess
import sys
from collections.abc import Iterator

Value = tuple[str, list[int], memoryview]


def arrays_in(repliq: str, checkpoint: str) -> Iterator[tuple[str, Value]]:
    listing = subprocess.check_output([repliq, "inspect", "--json", "--", checkpoint])
    for path in json.loads(listing)["files"]:
        with open(path, "rb") as file:
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        start = 8 + struct.unpack_from("<Q", data)[0]
        for name, entry in json.loads(bytes(data[8:start])).items():
            if name != "__metadata__":
                begin, end = entry["data_offsets"]
                yield name, (entry["dtype"], entry["shape"], data[start + begin : start + end])


def same(a: Value, b: Value) -> bool:
    return a[:2] == b[:2] and bytes(a[2]) == bytes(b[2])  # Views compare an item at a time.


def main(repliq: str, checkpoint: str, *copies: str) -> None:
    originals: dict[str, list[Value]] = {}  # Several shards may hold one name.
    for name, value in arrays_in(repliq, checkpoint):
        originals.setdefault(name, []).append(value)
    for copy in copies:
        found = dict(arrays_in(repliq, copy))
        for name in originals.keys() | found.keys():
            if name not in found or not any(same(found[name], v) for v in originals.get(name, [])):
                sys.exit(f"{copy} differs from {checkpoint} in array {name!r}")
    print(f"compared    {len(copies)} saved replicas have all {len(originals)} arrays, bit for bit")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 3 else sys.exit(__doc__)
