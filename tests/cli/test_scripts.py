"""The scripts that check and present the project."""

import json
import re
import shutil
import sys

import pytest
from conftest import BUILD, ROOT, run, succeeded


@pytest.mark.parametrize(
    "file, line",
    [
        ("src/core/fail.cpp", '#include "store/pack.hpp"'),
        ("src/store/pack.cpp", "MPI_Barrier(comm);"),
        ("python/src/context.cpp", "MPI_Comm_f2c(handle);"),
        ("src/core/fail.cpp", "#include <repliq/store.hpp>"),
        ("src/memory/pools.cpp", "cudaFree(block);"),
        ("src/store/pack.cpp", "ncclGroupEnd();"),
        ("src/store/pack.cpp", "#ifdef WITH_CUDA"),
        ("include/repliq/array.hpp", "#include <cuda_runtime.h>"),
    ],
)
def test_the_check_of_layers_finds_each_breach(tmp_path, file, line):
    for folder in ["include", "src", "python"]:
        shutil.copytree(ROOT / folder, tmp_path / folder)
    succeeded(run(ROOT / "launch/layers.sh", tmp_path))
    (tmp_path / file).write_text(line + "\n")
    result = run(ROOT / "launch/layers.sh", tmp_path)
    assert (result.returncode, result.stdout) == (1, f"{file}:1:{line}\n")


def test_the_library_exports_only_its_own_names():
    symbols = succeeded(run("nm", "-DC", "--defined-only", BUILD / "lib/librepliq.so")).splitlines()
    names = [symbol.split(maxsplit=2)[2].split(" for ")[-1] for symbol in symbols]
    assert len(names) > 100 and all(name.startswith("repliq::") for name in names)
    inner = {name for name in names if name.startswith("repliq::detail::")}
    assert inner == {"repliq::detail::survey_gpus()", "repliq::detail::nccl_version()"}


def test_the_chart_shows_the_ratios_it_is_given(tmp_path):
    script = ROOT / "benchmarks/chart.py"
    rows = [
        {"case": case, "ratio": 7.7}
        for case in re.findall(r'^    "(\S+)":', script.read_text(), re.M)
    ]
    command = [sys.executable, script, tmp_path / "chart.svg", tmp_path / "results.json"]
    (tmp_path / "results.json").write_text(json.dumps(rows[1:]))
    assert f"lack {rows[0]['case']}" in run(*command).stderr
    (tmp_path / "results.json").write_text(json.dumps(rows))
    succeeded(run(*command))
    assert (tmp_path / "chart.svg").read_text().count("7.7×") == len(rows)


def test_the_manuals_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for path, anchor in re.findall(r"[^[]\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
            assert not anchor or anchor in [h.lower().replace(" ", "-") for h in headings], anchor
