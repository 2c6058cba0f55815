"""What ships: the wheel."""

import configparser
import subprocess
import sys
import zipfile

from deploy.environment import PROJECT

PACKAGES = {"redshard_server": "server", "redshard_router": "router", "redshard_kernels": "kernels"}


def test_the_wheel_holds_the_typed_packages_and_the_command(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=PROJECT, check=True)
    (path,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(path) as wheel:
        names = set(wheel.namelist())
        (listing,) = (name for name in names if name.endswith("entry_points.txt"))
        entry_points = configparser.ConfigParser()
        entry_points.read_string(wheel.read(listing).decode())

    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == set(PACKAGES)
    for package, folder in PACKAGES.items():
        assert f"{package}/py.typed" in names
        sources = (PROJECT / folder / package).rglob("*.py")
        assert {source.relative_to(PROJECT / folder).as_posix() for source in sources} <= names
    assert {f"redshard_router/api/ui/page.{kind}" for kind in ("html", "css", "js")} <= names
    module, _ = entry_points["console_scripts"]["redshard"].split(":")
    assert f"{module.replace('.', '/')}/__init__.py" in names
