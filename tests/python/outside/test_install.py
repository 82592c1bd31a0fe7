"""Each way compiles the library."""

import shutil
import sys

import pytest
from conftest import ROOT, on_ranks, on_request, run, succeeded

PROGRAM = """
import importlib.resources, sys, repliq
with repliq.Context() as context:
    store = repliq.Store(context, "weights")
    store.load(sys.argv[1])
    files = {file.name for file in importlib.resources.files(repliq).iterdir()}
    assert {"py.typed", "_core.pyi", "torch.py"} <= files and repliq.__file__.startswith(sys.prefix)
    sys.stdout.write(f"{store['bias'].dtype} {store.verify().replicas}\\n")
"""


@on_request
@pytest.mark.timeout(900)
@pytest.mark.parametrize("way", ["git", "folder", "wheel"])
def test_it_works_in_a_fresh_environment(way, tmp_path, small_model):
    source, env = tmp_path / "source", {"PYTHONPATH": ""}
    listed = run("git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if listed.returncode != 0:
        pytest.skip("needs a git checkout")
    for name in filter(lambda name: (ROOT / name).is_file(), listed.stdout.split("\0")):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)

    python = tmp_path / "environment/bin/python"
    succeeded(run(sys.executable, "-m", "venv", tmp_path / "environment"))

    def pip(*arguments):
        succeeded(run(python, "-m", "pip", *arguments, cwd=source, env=env, timeout=800))

    if way == "git":
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in [["init"], ["add", "."], [*identity, "commit", "-m", "All"]]:
            succeeded(run("git", *command, cwd=source))
        pip("install", f"git+file://{source}")
    elif way == "folder":
        pip("install", ".")
    else:
        pip("wheel", "--wheel-dir", tmp_path, ".")
        pip("install", "--no-index", *tmp_path.glob("repliq-*.whl"))
    shutil.rmtree(source)
    result = on_ranks(2, python, "-c", PROGRAM, small_model, cwd=tmp_path, env=env)
    assert succeeded(result) == "bfloat16 2\n" * 2
