"""The Helm chart, as Helm renders it, against the server that it would start."""

import re

import pytest
import yaml

from redshard_server.cli import container
from tests.api.command import serving
from tests.deploy.tools import run
from tests.text.checkpoints import SMOLLM, copy_tokenizer

CHART = "deploy/helm/redshard"
SCALING = {
    "serviceMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
    "autoscaling": {"enabled": True, "prometheusUrl": "http://prometheus:9090"},
}


def helm(*words, values, check=True):
    return run("helm", *words, CHART, "-f", "-", input=yaml.safe_dump(values), check=check)


def render(**values):
    text = helm("template", "chat", "--namespace", "team", values=values).stdout
    return {each["kind"]: each for each in yaml.safe_load_all(text) if each}


def pod(**values):
    spec = render(**values)["Deployment"]["spec"]["template"]["spec"]
    return spec, spec["containers"][0]


@pytest.mark.parametrize("values", [{}, SCALING, {"dataClaim": "a", "secretName": "b", "gpus": 0}])
def test_lint(values):
    assert "0 chart(s) failed" in helm("lint", "--strict", values=values).stdout


def test_a_pod_asks_for_a_gpu_beside_other_limits_or_for_none():
    limits = pod(resources={"limits": {"memory": "64Gi"}})[1]["resources"]["limits"]
    assert limits == {"amd.com/gpu": 1, "memory": "64Gi"}
    assert "limits" not in pod(gpus=0)[1]["resources"]


@pytest.mark.parametrize(
    ("values", "sizes"),
    [
        ({}, (None, None, 1)),
        ({"gpus": 2}, (2, 1, 1)),
        ({"gpus": 8, "dataParallel": 2, "pipelineParallel": 2}, (2, 2, 2)),
        ({"gpus": 0, "dataParallel": 2}, (1, 1, 2)),
    ],
)
def test_no_device_of_a_pod_is_left_idle(values, sizes):
    got = container.container_settings(pod(**values)[1]["args"], {})
    assert (got.tensor_parallel_size, got.pipeline_parallel_size, got.data_parallel_size) == sizes


def test_devices_that_do_not_divide_are_refused():
    refusal = helm("template", values={"gpus": 4, "dataParallel": 3}, check=False).stderr
    assert "must be a multiple" in refusal


def test_a_pod_that_knows_its_groups_is_never_root():
    spec, server = pod(deviceGroups=[993])
    assert spec["securityContext"]["runAsNonRoot"]
    assert spec["securityContext"]["supplementalGroups"] == [993]
    assert server["securityContext"]["capabilities"] == {"drop": ["ALL"]}


def test_the_server_takes_the_arguments_and_has_time_to_load_and_to_drain():
    spec, server = pod(args=["--max-model-len", 1_000_000], startupSeconds=95)
    settings = container.container_settings(server["args"], {})
    assert settings.max_model_len == 1_000_000
    assert settings.port == server["ports"][0]["containerPort"]
    _, pause = server["lifecycle"]["preStop"]["exec"]["command"]
    assert int(pause) + settings.shutdown_timeout < spec["terminationGracePeriodSeconds"]
    assert (
        server["startupProbe"]["periodSeconds"] * server["startupProbe"]["failureThreshold"] >= 95
    )


def test_probes_and_scrapes_need_no_key_and_scaling_reads_real_series(tmp_path):
    folder = copy_tokenizer(SMOLLM, tmp_path)
    found, (_, server) = render(**SCALING), pod(model=str(folder))
    words = ("launch", *server["args"], "--host", "127.0.0.1", "--port", "0")
    with serving(folder, *words, env={"VLLM_API_KEY": "k"}) as http:
        for kind in ("startup", "readiness", "liveness"):
            assert http.get(server[f"{kind}Probe"]["httpGet"]["path"]).status_code == 200, kind
        metrics = http.get(found["ServiceMonitor"]["spec"]["endpoints"][0]["path"]).text
    queries = [
        trigger["metadata"]["query"] for trigger in found["ScaledObject"]["spec"]["triggers"]
    ]
    scope = f'{{namespace="team",service="{found["Service"]["metadata"]["name"]}"}}'
    assert any(f"redshard_requests_waiting{scope}" in query for query in queries)
    assert all(f"\n{re.search(r'redshard_[a-z_]+', query)[0]} " in metrics for query in queries)
    assert "replicas" not in found["Deployment"]["spec"], "an upgrade would undo the scaling"


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        ({"serviceMonitor": {}}, "serviceMonitor"),
        ({"autoscaling": {"enabled": True}}, "prometheusUrl"),
    ],
)
def test_scaling_without_its_metrics_is_refused(broken, cause):
    assert (
        f"autoscaling needs {cause}"
        in helm("template", values=SCALING | broken, check=False).stderr
    )
