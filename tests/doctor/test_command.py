"""The whole command: on this CPU, and with mock builds of torch."""

import json
import os
import socket
import subprocess
import sys
from contextlib import closing

import pytest

from redshard_router.settings import Settings
from redshard_server.doctor.examination import KERNELS, Examination
from redshard_server.doctor.facts import Finding
from redshard_server.doctor.isolation import Failure, Hang, Sandbox
from redshard_server.doctor.privacy import Redactor
from tests.doctor.machines import CPU, MI250, ROCM, amd, torch_source, write
from tests.models.common import random_model

LAUNCH = """
import sys
from redshard_server.cli import main
status = main()
sys.exit(99 if "torch" in sys.modules else status)
"""


def doctor(*words, **variables):
    command = [sys.executable, "-c", LAUNCH, "doctor", *map(str, words)]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_every_check_that_the_cpu_can_run(tmp_path):
    pytest.importorskip("triton")
    (model := random_model("llama")).save_pretrained(tmp_path)
    flags = ("--json", "--device", "cpu", "--kv-cache-tokens", "1024")
    result = doctor(tmp_path, *flags, TRITON_INTERPRET=1)
    report = json.loads(result.stdout)
    assert result.returncode == 0 and report["ok"], result.stdout
    passed = [finding for finding in report["findings"] if finding["status"] == "ok"]
    assert [finding["topic"] for finding in passed] == [
        "versions", "bandwidth", *["kernel"] * len(KERNELS), "collectives", "memory plan",
        "speed bound", "speed bound",
    ]  # fmt: skip

    plan, short, full = (finding["figures"] for finding in passed[-3:])
    matrices = sum(weight.nbytes for weight in model.parameters() if weight.dim() == 2)
    token_bytes = 2 * 2 * 2 * 16 * 4  # Layers, keys and values, heads, their size, and float32.
    weights = sum(weight.nbytes for weight in model.parameters())
    assert (plan["weight_bytes"], plan["kv_bytes"]) == (weights, 1024 * token_bytes)
    read = matrices - model.model.embed_tokens.weight.nbytes + 512 * token_bytes
    assert full["tokens_per_s"] == pytest.approx(passed[1]["figures"]["copy_gb_per_s"] * 1e9 / read)
    assert short["tokens_per_s"] > full["tokens_per_s"]


def test_the_plan_of_a_sharded_model(tmp_path):
    (model := random_model("llama")).save_pretrained(tmp_path)
    sizes = {"tensor_parallel_size": 2, "kv_cache_tokens": 1024}
    bandwidth = Finding("", "ok", "", figures={"copy_gb_per_s": 1})
    with closing(Sandbox(300)) as sandbox:
        arguments = Settings(model="test", device="cpu", **sizes), tmp_path, bandwidth
        plan, _, full = sandbox.call("redshard_server.doctor.model:check_model", *arguments)
    assert plan.summary.startswith("with --tensor-parallel-size 2, each of 2 ranks has")
    matrices = sum(weight.nbytes for weight in model.parameters() if weight.dim() == 2)
    assert plan.figures["weight_bytes"] == pytest.approx(matrices / 2, rel=0.01)
    read = matrices - model.model.embed_tokens.weight.nbytes + 512 * 512
    assert full.figures["tokens_per_s"] == pytest.approx(2e9 / read)


def test_a_torch_that_crashes_is_reported_and_the_report_names_no_one(tmp_path):
    private = ["someone", "a-long-password", "short", socket.gethostname(), str(tmp_path)]
    said = f"cannot load {tmp_path}/lib/libhip.so: {' '.join(private[:-1])}"
    write(tmp_path, {"torch.py": f"import os; print({said!r}); os.abort()"})
    variables = {"PYTHONPATH": tmp_path, "USER": "someone", "A_PASSWORD": "a-long-password"}

    text = doctor(**variables)
    assert text.returncode == 1 and "crashed (Aborted)" in text.stdout
    assert "Reinstall torch" in text.stdout and "Errors: 1." in text.stdout

    result = doctor("--json", "--api-key", "short", **variables)
    (finding,) = json.loads(result.stdout)["findings"]
    assert result.returncode == 1
    assert finding["summary"].endswith("<path>/libhip.so: <user> <secret> <secret> <host>")
    assert "someone" not in result.stdout and str(tmp_path) not in result.stdout


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("account/model lacks config.json", "<model> lacks config.json"),
        ("at https://name:word@proxy.example/x now", "at <url> now"),
        (f"token hf_{'a' * 34}", "token <secret>"),
        ("'/scratch/other/cache/x.so', /home/other", "'<path>/x.so', <path>/<user>"),
        ("/tmp/torchinductor_someone", "<path>/torchinductor_<user>"),
        ("/dev/dri/renderD128 at 3 GB/s, false", "/dev/dri/renderD128 at 3 GB/s, false"),
    ],
)
def test_redaction(text, clean):
    environ = {"USER": "someone", "TOKENIZERS_PARALLELISM": "false"}
    assert Redactor(Settings(model="account/model"), environ).clean([text]) == [clean]


class MockMachine(Sandbox):
    """Reads the mock tree and imports the mock torch. A check's outcome is given by name."""

    def __init__(self, root, outcomes):
        super().__init__(60)
        self.root, self.outcomes = root, outcomes

    def call(self, function, *arguments):
        name = function.partition(":")[2]
        if name == "read_system":
            return super().call(function, self.root, {"CC": sys.executable})
        if name == "describe_torch":
            return super().call(function)
        outcome = self.outcomes.get(arguments[0] if name == "check_kernel" else name, "ok")
        if isinstance(outcome, Failure):
            raise outcome
        return Finding("", outcome, name)


@pytest.fixture
def examine(tmp_path, monkeypatch):
    def run(torch, model="", **outcomes):
        write(tmp_path, amd(MI250, MI250) | {"torch.py": torch})
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        with closing(MockMachine(tmp_path, outcomes)) as sandbox:
            return list(Examination(Settings(model=model), sandbox).findings())

    return run


def test_no_check_falls_to_the_cpu_beside_a_gpu(examine):
    findings = [(finding.topic, finding.status) for finding in examine(torch_source(CPU))]
    assert findings == [("versions", "ok"), ("gpu", "error"), ("device checks", "skipped")]


def test_on_an_mi250_each_failure_gets_its_remedy_and_the_rest_still_run(examine):
    findings = examine(
        torch_source(ROCM, "gfx90a", "gfx90a"),
        model="/no/such/folder",
        attention=Failure("crashed"),
        check_flash="error",
        check_graphs="error",
        check_collectives=Failure("gave no answer"),
    )
    kernels = [finding for finding in findings if finding.topic == "kernel"]
    assert len(kernels) == 2 * len(KERNELS)
    assert [f.summary for f in kernels if f.status == "error"] == ["attention crashed"] * 2
    last = {finding.topic: f"{finding.status} {finding.remedy}" for finding in findings}
    assert last["flash-attn"].startswith("warning Serve with --attention-backend triton")
    assert last["graphs"].startswith("error Serve with --enforce-eager")
    assert last["collectives"].startswith("warning") and last["model"].startswith("error Name")


def test_a_device_that_cannot_even_copy_ends_the_checks(examine):
    findings = examine(torch_source(ROCM, "gfx90a"), check_bandwidth=Failure("gave no answer"))
    assert [finding.status for finding in findings[-2:]] == ["error", "skipped"]


def test_a_second_hang_skips_the_rest(examine):
    findings = examine(torch_source(ROCM, "gfx90a"), inputs=Hang("hung"), activation=Hang("hung"))
    statuses = [finding.status for finding in findings if finding.topic in ("kernel", "graphs")]
    assert statuses[:3] == ["error", "ok", "error"] and set(statuses[3:]) == {"skipped"}
