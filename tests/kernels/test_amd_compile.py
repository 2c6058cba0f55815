import json
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from redshard_kernels import gpu

pytest.importorskip("triton")

EVERY_KERNEL = ["qwen:float16", "gptq:bfloat16", "mxfp4-experts:bfloat16", "adapters:float16"]
EVERY_KERNEL += ["packed:bfloat16"]
HALF_PRECISION = [*EVERY_KERNEL, "llama-8b:bfloat16"]
OTHER_LAYOUTS = ["q5_k+q6_k:float16", "fp8:bfloat16", "experts:float16", "int8-cache:bfloat16"]


def launched_kernels():
    """Every kernel of the package: a jitted function that no other one calls."""
    text = "".join(path.read_text() for path in Path(gpu.__file__).parent.glob("*.py"))
    jitted = [part.partition("def ")[2] for part in text.split("@triton.jit")[1:]]
    bodies = "".join(re.split(r"\n\n\n|\n\"\"\"", part)[0].partition("(")[2] for part in jitted)
    names = [part.partition("(")[0] for part in jitted]
    return {name for name in names if not re.search(rf"\b{name}\(", bodies)}


@pytest.mark.parametrize(
    ("architecture", "models"),
    [
        ("gfx90a", [*HALF_PRECISION, *OTHER_LAYOUTS, "smollm:bfloat16", "llama-8b:float32"]),
        ("gfx942", HALF_PRECISION),
        ("gfx1100", HALF_PRECISION),
        ("gfx1151", EVERY_KERNEL),
    ],
)
def test_every_kernel_compiles_and_fits(architecture, models):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.cross_compile", architecture, *models]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]

    assert {kernel["kernel"] for kernel in kernels} >= launched_kernels() > {"attend_tiles"}
    assert [kernel for kernel in kernels if kernel["lds"] > 64 * 1024] == []
    spilling = [kernel for kernel in kernels if kernel["vgpr_spill_count"]]
    if spilling:
        warnings.warn(f"register spills on {architecture}: {spilling}", stacklevel=1)
    if architecture == "gfx90a":
        assert [kernel for kernel in spilling if "float32" not in kernel["model"]] == []
