"""What wheel.sh runs with the installed wheel. The argument says how bytes should travel."""

import json
import os
import struct
import sys
import tempfile

import repliq

way = sys.argv[1]
header = json.dumps({"w": {"dtype": "U8", "shape": [1 << 20], "data_offsets": [0, 1 << 20]}})
data = struct.pack("<Q", len(header)) + header.encode() + bytes(range(256)) * 4096

with repliq.Context(shared_memory=False) as context, tempfile.TemporaryDirectory() as folder:
    assert context.ranks == int(os.environ["EXPECTED"])
    with open(f"{folder}/in", "wb") as file:
        file.write(data)
    for mode in ["immediate", "lazy"]:
        store = repliq.Store(context, mode, lazy=mode == "lazy")
        report = store.load(f"{folder}/in")
        store.save(f"{folder}/{mode}")
        with open(f"{folder}/{mode}", "rb") as file:
            assert file.read().endswith(data[-(1 << 20) :])
        if mode == "immediate" and context.ranks > 1:
            assert list(report.transports) == ["TCP" if way == "plain" else way], report

if way == "plain":
    with open("/proc/self/maps") as file:
        assert not {"libmpi", "libcudart"} & set(file.read().replace("/", ".").split("."))
    try:
        repliq.Context(devices="cuda", alone=True)
        sys.exit("there is no CUDA here")
    except repliq.Error as error:
        assert "libcudart" in str(error) or "libnccl" in str(error), error
print(f"rank {context.rank} of {context.ranks} passed ({way})")
