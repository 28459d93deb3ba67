"""Download the wheels that an offline GPU host lacks for gpu_check.py.

    python benchmarks/gpu_pack.py wheels [--has FILE] [--python-version 3.12]

The needs come from pyproject.toml. FILE says what the host has, as `pip list --format=freeze` does;
a name without a version counts as new enough. Any llvmlite will do, as only the CPU needs it.
"""

import subprocess
import sys
import tomllib
from email import message_from_bytes
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

import click
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

HERE = Path(__file__).parent
FOR_TESTS = "hypothesis", "jsonschema", "pytest", "pytest-xdist"
PLATFORMS = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 36)]
PLATFORMS.append("--platform=manylinux2014_x86_64")


def installed(listing):
    lines = (line.partition("#")[0].strip() for line in listing.read_text().splitlines())
    pairs = (line.partition("==") for line in lines if line)
    return {canonicalize_name(name): version for name, _, version in pairs}


def needs_of(wheel):
    with ZipFile(wheel) as archive:
        (name,) = (each for each in archive.namelist() if each.endswith(".dist-info/METADATA"))
        return message_from_bytes(archive.read(name)).get_all("Requires-Dist", [])


def lacking(needs, has, python):
    host = {"python_version": python, "python_full_version": f"{python}.0", "extra": ""}
    host |= {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}
    for need in map(Requirement, needs):
        name = canonicalize_name(need.name)
        if name == "llvmlite" and name in has:
            continue
        is_there = name in has and (not has[name] or has[name] in need.specifier)
        if not is_there and (need.marker is None or need.marker.evaluate(host)):
            yield f"{name}{need.specifier}"


def download(needs, python, folder):
    """Fetch without dependencies, since pip would also fetch the gigabyte that the host has."""
    options = "--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={python}"
    command = [sys.executable, "-m", "pip", "download", *options, *PLATFORMS, "--dest", folder]
    if subprocess.run([*command, *needs]).returncode:
        raise click.ClickException(f"pip cannot fetch {', '.join(needs)}")
    return list(folder.glob("*.whl"))


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--has", type=click.Path(exists=True, path_type=Path), default=HERE / "gpu_host.txt")
@click.option("--python-version", "python", default="3.12", help="The host's.")
@click.option("--megabytes", default=60, help="Fail if the wheels take more.")
def main(folder, has, python, megabytes):
    if any(folder.glob("*.whl")):
        raise click.ClickException(f"{folder} has wheels already; name another folder")
    project = tomllib.loads((HERE.parent / "pyproject.toml").read_text())["project"]
    needs = [*project["dependencies"], *project["optional-dependencies"]["gpu"], *FOR_TESTS]
    has = installed(has)
    folder.mkdir(parents=True, exist_ok=True)
    while wanted := sorted(set(lacking(needs, has, python))):
        needs = []
        with TemporaryDirectory(dir=folder) as new:
            for wheel in download(wanted, python, Path(new)):
                name, version, *_ = wheel.name.split("-")
                for older in folder.glob(f"{name}-*.whl"):
                    older.unlink()
                has[canonicalize_name(name)] = version
                needs += needs_of(wheel.rename(folder / wheel.name))
    sizes = {wheel.name: wheel.stat().st_size / 1e6 for wheel in sorted(folder.glob("*.whl"))}
    for name, size in [*sizes.items(), ("in all", sum(sizes.values()))]:
        print(f"{size:6.1f} MB  {name}")
    if sum(sizes.values()) > megabytes:
        raise click.ClickException(f"the wheels take more than {megabytes} MB")


if __name__ == "__main__":
    main()
