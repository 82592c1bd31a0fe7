"""The scripts that check and present the project."""

import json
import os
import re
import shutil
import sys

import pytest
from conftest import BUILD, REPLIQ, ROOT, run, succeeded


@pytest.mark.parametrize(
    "file, line",
    [
        ("src/core/fail.cpp", '#include "model/pack.hpp"'),
        ("src/model/pack.cpp", '#include "replication/service.hpp"'),
        ("src/group/call.cpp", "MPI_Barrier(comm);"),
        ("src/model/pack.cpp", "MPI_Barrier(comm);"),
        ("python/src/context.cpp", "MPI_Comm_f2c(handle);"),
        ("src/core/fail.cpp", "#include <repliq/store.hpp>"),
        ("src/memory/pools.cpp", "cudaFree(block);"),
        ("src/model/pack.cpp", "ncclGroupEnd();"),
        ("src/model/pack.cpp", "#ifdef WITH_CUDA"),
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


def test_the_demos_comparison_finds_one_changed_bit(small_model):
    copy = small_model.with_name("copy")
    data = small_model.read_bytes()
    compare = [sys.executable, ROOT / "launch/same_arrays.py", REPLIQ, small_model, copy]
    copy.write_bytes(data)
    assert "all 2 arrays" in succeeded(run(*compare))
    copy.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert "in array 'bias'" in run(*compare).stderr


@pytest.mark.parametrize(
    "arguments, variables, status, line",
    [
        (["replicate"], {}, 0, "replicate +passed"),
        (["replicate", "two_gpus"], {}, 3, "two_gpus +skipped: there is one GPU"),
        (["streams"], {"GTEST_REPEAT": "0"}, 3, "ran no test"),
        (["--seconds", 1, "stores", "memory"], {}, 3, "memory +skipped: no time was left"),
        (["replicate", "two_gpus"], {"REPLIQ_NCCL": "off"}, 1, "replicate +failed"),
    ],
    ids="passed skipped empty late failed".split(),
)
def test_the_gpu_check_passes_only_what_ran(
    tmp_path, simulator, arguments, variables, status, line
):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho GPU 0: simulated GPU\n")
    tool.chmod(0o755)
    env = {**simulator, **variables, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    result = run(ROOT / "launch/gpu-check.sh", "--logs", tmp_path, *arguments, env=env)
    assert result.returncode == status and re.search(line, result.stdout), result.stdout


def test_a_default_build_has_machine_code_for_every_gpu_that_its_toolkit_knows(tmp_path, simulator):
    configure = ["env", "-u", "CUDAARCHS", "cmake", "-S", ROOT, "-B", tmp_path, "-G", "Ninja"]
    succeeded(run(*configure, "-DREPLIQ_TESTS=OFF"))
    commands = json.loads((tmp_path / "compile_commands.json").read_text())
    (command,) = [each["command"] for each in commands if each["file"].endswith("kernels.cu")]
    known = succeeded(run(command.split()[0], "--list-gpu-code")).split()
    wanted = {"sm_75", "sm_80", "sm_90", "sm_100", "sm_120"} & set(known)
    assert set(re.findall(r"sm_\d+", command)) == wanted
