"""The image's entry point, in a root folder of its own, with a `redshard` that says who it is."""

import os
import shutil
import stat
import subprocess

import pytest

from deploy.environment import PROJECT
from tests.deploy.tools import run

RENDER, VIDEO, SERVER, OWNER = 993, 44, 10001, 1234
BIND_ANY_PORT = 1 << 10
_REDSHARD = """#!/bin/sh
printf '%s\\n' "words:$*" "home:$HOME" "hub:${HF_HOME:-}"
grep -E '^(Uid|Groups|CapEff|NoNewPrivs):' /proc/self/status
if : <>/dev/kfd && : <>/dev/dri/renderD128; then echo gpu:open; fi
"""
_ENTER = """
for folder in usr etc proc; do mkdir -p $folder && mount --rbind /$folder $folder; done
exec chroot . "$@"
"""


@pytest.fixture
def root(tmp_path):
    """As the image has it, with devices that only their groups may open."""
    if os.geteuid() or subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("needs root, and a mount namespace")
    for folder in ("dev/dri", "data", "root/.cache", "opt"):
        (tmp_path / folder).mkdir(parents=True)
    for link in ("bin", "sbin", "lib", "lib64"):
        (tmp_path / link).symlink_to(f"usr/{link}")
    for name, group in (("kfd", RENDER), ("dri/renderD128", RENDER), ("null", 0)):
        os.mknod(tmp_path / "dev" / name, stat.S_IFCHR, os.stat(os.devnull).st_rdev)
        os.chown(tmp_path / "dev" / name, 0, group)
        os.chmod(tmp_path / "dev" / name, 0o660 if group else 0o666)
    shutil.copy(PROJECT / "deploy/image/entrypoint.sh", tmp_path / "opt/entrypoint")
    (tmp_path / "opt/redshard").write_text(_REDSHARD)
    for path in (tmp_path, tmp_path / "opt/redshard"):
        path.chmod(0o755)
    return tmp_path


def enter(root, *words, engine=(), **env):
    """`engine` is what the container's engine does first, as arguments of setpriv."""
    command = ["unshare", "--mount", "sh", "-ec", _ENTER, "sh", "setpriv", *engine, "entrypoint"]
    env |= {"PATH": "/opt:/usr/sbin:/usr/bin", "HOME": "/root"}
    done = subprocess.run([*command, *words], cwd=root, env=env, text=True, capture_output=True)
    assert (done.returncode, done.stderr) == (0, "")
    said = {k: v.strip() for k, _, v in (line.partition(":") for line in done.stdout.splitlines())}
    return said | {"Uid": set(map(int, said["Uid"].split())), "CapEff": int(said["CapEff"], 16)}


def files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def owners(root, *names):
    return {(root / name).lstat().st_uid for name in names}


def test_tgis_line_gets_its_volume_the_gpus_and_port_80_without_root(root):
    caches = ("data/hub/models--a--b/refs/main", "data/models--c--d/refs/main", "data/token")
    files(root, *caches, "data/records/2026.csv", "opt/private")
    (root / "data/hub/link").symlink_to("../../opt/private")
    (root / "data/xet").symlink_to("records")
    assert enter(root, "--model-id", "a/b", engine=["--groups", f"0,{VIDEO}"]) == {
        "words": "launch --model-id a/b",
        "home": "/data",
        "hub": "",
        "Uid": {SERVER},
        "Groups": f"{VIDEO} {RENDER} {SERVER}",
        "CapEff": BIND_ANY_PORT,
        "NoNewPrivs": "1",
        "gpu": "open",
    }
    assert owners(root, "data", *caches) == {SERVER}
    assert owners(root, "data/records", "data/records/2026.csv", "opt/private") == {0}


def test_vllms_mounted_cache_stays_its_owners(root):
    cache = "root/.cache/huggingface"
    files(root, f"{cache}/hub/from-a-container")
    os.chown(root / cache, OWNER, OWNER)
    said = enter(root, "a/b")
    assert (said["Uid"], said["hub"], said["gpu"]) == ({OWNER}, f"/{cache}", "open")
    assert owners(root, "data", cache, f"{cache}/hub/from-a-container") == {OWNER}


@pytest.mark.parametrize(
    ("words", "env"),
    [
        ("--download-dir /models a/b", {}),
        ("--huggingface-hub-cache=/models", {}),
        ("", {"HUGGINGFACE_HUB_CACHE": "/models"}),
        ("", {"HF_HOME": "/models"}),
    ],
)
def test_a_cache_elsewhere_is_prepared_too(root, words, env):
    enter(root, *words.split(), **env)
    assert owners(root, "models") == {SERVER}


def test_the_charts_capabilities_are_enough(root):
    files(root, "data/hub/old")
    said = enter(
        root, "doctor", engine=["--bounding-set=-all,+chown,+dac_override,+setgid,+setuid"]
    )
    assert (said["words"], said["Uid"], said["CapEff"], said["gpu"]) == (
        "doctor",
        {SERVER},
        0,
        "open",
    )
    assert owners(root, "data/hub/old") == {SERVER}


def test_tune_keeps_its_results_on_the_volume(root):
    files(root, "data/.cache/redshard/tuning.json")
    said = enter(root, "tune", "a/b")
    assert (said["words"], said["home"], said["gpu"]) == ("launch tune a/b", "/data", "open")
    assert owners(root, "data/.cache/redshard/tuning.json") == {SERVER}


def test_torchrun_is_not_root_either(root):
    (root / "opt/redshard").rename(root / "opt/torchrun")
    said = enter(root, "torchrun", "--nnodes=2")
    assert (said["words"], said["Uid"], said["gpu"]) == ("--nnodes=2", {SERVER}, "open")


def test_another_user_is_left_as_it_is(root):
    said = enter(root, "a/b", engine=[f"--reuid={OWNER}", f"--groups={RENDER}"])
    assert (said["Uid"], said["gpu"], said["home"]) == ({OWNER}, "open", "/root")
    assert owners(root, "data") == {0}


def test_the_scripts_pass_shellcheck():
    assert not run("shellcheck", "deploy/image/entrypoint.sh", "deploy/slurm/serve.sbatch").stdout
