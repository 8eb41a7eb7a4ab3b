"""Install a wheel, a source distribution or a git URL into a new virtual environment, and test it.

Usage: python tests/install_smoke_test.py dist/fuzzy_mtl-*.whl
"""

import json
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

PACKAGE_CHECK_SCRIPT = """
import importlib.metadata, importlib.util, pathlib, mtl

assert (pathlib.Path(mtl.__file__).parent / "py.typed").exists(), "py.typed is missing"
wheel_metadata = importlib.metadata.distribution("fuzzy-mtl").read_text("WHEEL")
assert "-abi3-" in wheel_metadata, f"expected an abi3 tag in WHEEL, got {wheel_metadata!r}"
for extra in ("torch", "vision", "ray", "sklearn"):
    dependency = "torch" if extra == "vision" else extra
    assert not importlib.util.find_spec(dependency), f"{dependency} is installed without [{extra}]"
    try:
        module = getattr(mtl, extra)
        for name in module.__all__:
            getattr(module, name)
    except mtl.MtlError as error:
        assert f"[{extra}]" in str(error), error
    else:
        raise AssertionError(f"mtl.{extra} raised no error, expected one that names [{extra}]")
"""


def run_in_environment(environment_directory, program, *arguments):
    """Run a `program` of the virtual environment, and return its standard output."""
    program_path = Path(environment_directory, "Scripts" if os.name == "nt" else "bin", program)
    return subprocess.check_output([program_path, *arguments], cwd=environment_directory)


def main(package):
    # A PYTHONPATH that includes the checkout would mask files that are missing from the package.
    os.environ.pop("PYTHONPATH", None)
    package = Path(package).resolve() if Path(package).exists() else package
    with tempfile.TemporaryDirectory() as directory:
        venv.create(directory, with_pip=True)
        run_in_environment(directory, "python", "-m", "pip", "install", "--quiet", package)
        run_in_environment(directory, "python", "-c", PACKAGE_CHECK_SCRIPT)
        fit_output = run_in_environment(directory, "mtl", "fit", "--task", "wind", "--json")
        tasks = json.loads(fit_output)["tasks"]
        assert len(tasks) == 4, tasks
        assert all(task["r2"] > 0.9 for task in tasks), tasks
        version = run_in_environment(directory, "mtl", "--version").decode().strip()
        print(f"{version}, installed from {package}, passed the smoke test")


if __name__ == "__main__":
    main(*sys.argv[1:])
