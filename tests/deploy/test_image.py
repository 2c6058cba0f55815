"""The image's pins agree with the project's."""

import os
import re
import subprocess

import pytest

from deploy.environment import PROJECT, TORCH_TAGS, TORCH_VERSION
from deploy.image.pins import declared


def test_the_image_holds_the_makefiles_torch_and_the_project_admits_it():
    pinned = re.findall(r"pip install torch==(\S+)", (PROJECT / "Dockerfile").read_text())
    assert set(pinned) == {f"{TORCH_VERSION}+{tag}" for tag in TORCH_TAGS.values()}
    requirements = {r.name: r for r in declared()}
    assert all(version in requirements["torch"].specifier for version in pinned)
    assert "triton" not in requirements, "it would overwrite the triton-rocm that torch brings"


@pytest.mark.parametrize(
    ("asked", "built"),
    [("gfx90a;gfx942", "gfx90a;gfx942"), ("gfx1100;gfx90a", "gfx90a"), ("gfx1100", "")],
)
def test_flash_attn_is_built_for_the_targets_that_it_has(tmp_path, asked, built):
    (step,) = re.findall(r"RUN (mkdir /wheels.*?fi)\n", (PROJECT / "Dockerfile").read_text(), re.S)
    (tmp_path / "pip").write_text('#!/bin/sh\nprintf %s "$GPU_ARCHS"')
    (tmp_path / "pip").chmod(0o755)
    environ = {"PATH": f"{tmp_path}:{os.defpath}", "GPU_ARCHS": asked}
    command = step.replace("/wheels", "wheels")
    assert subprocess.check_output(command, shell=True, cwd=tmp_path, env=environ).decode() == built


def test_the_image_pins_every_other_requirement_at_a_version_that_the_project_admits():
    text = (PROJECT / "deploy/image/requirements.txt").read_text()
    pins = dict(re.findall(r"^(\S+)==(\S+)$", text, re.MULTILINE))
    unmet = {r.name for r in declared() if r.name not in pins or pins[r.name] not in r.specifier}
    assert unmet == {"torch"}, "run `make pins`"
