"""Takes each ordering statement out of the library, and looks for a test that then fails.

The library is built once, with a switch around each statement. The tests are those of build/ that
run on the simulator, the quickest first. Statements are cut in groups, which are halved until a
failure is pinned on one.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from statements import FOLDERS, rewrite

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / "build-ordering"
FIRST_SUITES = ["sim.order", "sim.streams.1rank", "sim.python.streams", "sim.streams", "sim.faults"]
# One statement holds shared memory for other ranks, which only hosts have.
SUITES = r"^sim\.(?!bench|huge|itself)|^host\.(2ranks|lazy\.3ranks)$"


def build():
    statements = []
    source = WORK / "source"
    for name in ["CMakeLists.txt", "cmake", "include", "launch", "python", "src", "third_party"]:
        for path in sorted([ROOT / name, *(ROOT / name).rglob("*")]):
            file = str(path.relative_to(ROOT))
            if path.is_dir() or "__pycache__" in file:
                continue
            text = path.read_text()
            if file.startswith(tuple(FOLDERS)) and file.endswith("pp"):
                text = rewrite(file, text, statements)
            if not (source / file).exists() or (source / file).read_text() != text:
                (source / file).parent.mkdir(parents=True, exist_ok=True)
                (source / file).write_text(text)
    options = {
        "CMAKE_BUILD_TYPE": "None",
        "CMAKE_UNITY_BUILD": "ON",
        "CMAKE_CUDA_ARCHITECTURES": "90-virtual",
        "CMAKE_CXX_FLAGS": f"-Og -w -include optional -include {ROOT}/tests/ordering/cut.hpp",
        "REPLIQ_TESTS": "OFF",
        "REPLIQ_PYTHON": "ON",
        "Python_EXECUTABLE": sys.executable,
    }
    flags = [f"-D{name}={value}" for name, value in options.items()]
    for command in [
        ["cmake", "-S", source, "-B", WORK, "-G", "Ninja", *flags],
        ["cmake", "--build", WORK, "-j", str(os.cpu_count()), "--target", "repliq", "_core"],
    ]:
        subprocess.run(command, check=True, stdout=sys.stderr)
    return statements


def suites(pattern):
    listing = subprocess.check_output(
        ["ctest", "--test-dir", ROOT / "build", "--show-only=json-v1"]
    )
    found = {
        test["name"]: test["command"]
        for test in json.loads(listing)["tests"]
        if re.search(SUITES, test["name"]) and re.search(pattern, test["name"])
    }

    def rank(name):
        return [not name.startswith(first) for first in FIRST_SUITES], name.startswith("host")

    return {name: found[name] for name in sorted(found, key=rank)}


def run(command, seconds, **variables):
    """The name of the test that failed, or None. A hang is a failure."""
    libraries = f"LD_LIBRARY_PATH={WORK}/lib:"
    words = [word.replace("LD_LIBRARY_PATH=", libraries) for word in command]
    variables |= {"LD_LIBRARY_PATH": f"{WORK}/lib", "PYTHONPATH": f"{WORK}/python"}
    variables |= {"GTEST_FAIL_FAST": "1", "OMPI_MCA_odls_base_sigkill_timeout": "0"}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        job = subprocess.Popen(
            words,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            if job.wait(seconds) in (0, 77):
                return None
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGTERM)
            job.wait()
        output.seek(0)
        text = output.read()
        started = ["a Python test", *re.findall(r"\[ RUN +\] (\S+)", text)]
        return [*re.findall(r"\[ +FAILED +\] ([^\s,]+)", text), started[-1]][0]


def hunt(name, command, alive, pool):
    """Yields each of the statements whose loss this suite notices, with the test that does."""
    with tempfile.NamedTemporaryFile("r", dir=WORK) as log:
        start = time.monotonic()
        if failure := run(command, 600, ORDERING_LOG=log.name):
            sys.exit(f"{name} fails in {failure} with nothing cut")
        seconds = 20 + 4 * (time.monotonic() - start)
        reached = sorted(alive & {int(line) for line in log})

    def attempt(group):
        return run(command, seconds, ORDERING_CUT=f",{','.join(map(str, group))},")

    # The first suites were written for this, and catch most of what they reach.
    size = 1 if name.startswith(FIRST_SUITES[0]) else max(len(reached), 1)
    groups = [reached[at : at + size] for at in range(0, len(reached), size)]
    while groups:
        failed = [
            (g, test) for g, test in zip(groups, pool.map(attempt, groups), strict=True) if test
        ]
        yield from ((group[0], test) for group, test in failed if len(group) == 1)
        groups = [
            half for group, _ in failed if len(group) > 1 for half in (group[::2], group[1::2])
        ]


def main():
    parser = argparse.ArgumentParser(prog="ordering-check.sh", description=__doc__)
    parser.add_argument("--suites", default="", help="run only the suites whose names match")
    parser.add_argument("places", nargs="?", default="", help="cut only where FILE:LINE matches")
    arguments = parser.parse_args()
    statements = build()
    places = [f"{statement.file}:{statement.line}" for statement in statements]
    alive = {number for number, place in enumerate(places) if re.search(arguments.places, place)}
    total = len(alive)
    with ThreadPoolExecutor(2 * os.cpu_count()) as pool:
        for name, command in suites(arguments.suites).items():
            for number, test in list(hunt(name, command, alive, pool)) if alive else []:
                alive.remove(number)
                print(f"noticed    {places[number]}: {name}, {test}", flush=True)
    for number in sorted(alive):
        print(f"UNNOTICED  {places[number]}: {statements[number].text}")
    print(f"{total - len(alive)} of {total} statements make a test fail when they are cut")
    sys.exit(1 if alive or total == 0 else 0)


if __name__ == "__main__":
    main()
