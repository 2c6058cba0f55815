"""Keys, CORS, TLS, request limits and what stays out of the log, over real sockets."""

import json
import shutil
import socket
import ssl
import subprocess

import httpx
import openai
import psutil
import pytest

from redshard_router.api.access import OPEN_ROUTES
from tests.api import fake_engine
from tests.api.command import log, serving, start
from tests.api.harness import wait_for
from tests.text.checkpoints import SMOLLM, copy_tokenizer

KEY, OTHER_KEY = "key-of-one-team", "key-of-another"
BEARER = {"authorization": f"Bearer {KEY}"}
ORIGIN = "https://app.example"
COMPLETION = {"prompt": "one two", "max_tokens": 2}
PRIVATE = "zanzibar"


def serve(folder, *flags, **how):
    return serving(folder, "serve", folder, "--port", "0", *flags, **how)


@pytest.fixture(scope="module")
def guarded_folder(tmp_path_factory):
    return copy_tokenizer(SMOLLM, tmp_path_factory.mktemp("guarded"))


@pytest.fixture(scope="module")
def guarded(guarded_folder):
    flags = ["--api-key", KEY, OTHER_KEY, "--allowed-origins", json.dumps([ORIGIN])]
    flags += ["--root-path", "/llm/", "--payload-limit", "2k", "--max-input-tokens", "8"]
    with serve(guarded_folder, *flags, "--max-concurrent-requests", "1") as http:
        yield http
    assert len(log(guarded_folder).splitlines()) == 1
    assert KEY not in log(guarded_folder)


def running(http):
    return "redshard_requests_running 1.0" in http.get("/metrics").text


def test_every_route_but_the_open_ones_needs_the_key(guarded):
    paths = guarded.get("/openapi.json", headers=BEARER).json()["paths"]
    routes = {(method.upper(), path) for path in paths for method in paths[path]}
    assert routes > OPEN_ROUTES | {("POST", "/"), ("POST", "/tokenize"), ("GET", "/v1/models")}
    routes |= {("POST", "/added/later"), ("GET", "/openapi.json"), ("POST", "/health")}
    for method, path in routes:
        for prefix in ("", "/llm"):
            status = guarded.request(method, prefix + path).status_code
            assert status == (200 if (method, path) in OPEN_ROUTES else 401), (method, path)


def test_a_probe_that_asks_only_for_headers_is_treated_alike(guarded):
    assert guarded.head("/health").status_code != 401
    assert guarded.head("/v1/models").status_code == 401


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (BEARER, 200),
        ({"authorization": f"bearer {OTHER_KEY}"}, 200),
        ({"x-api-key": KEY}, 200),
        ({"x-api-key": KEY, "authorization": "Bearer unused"}, 200),
        ({"authorization": KEY}, 401),
        ({"authorization": f"Basic {KEY}"}, 401),
        ({"authorization": f"Bearer {KEY[:-1]}"}, 401),
        ({"authorization": f"Bearer {KEY}x"}, 401),
        ({"x-api-key": ""}, 401),
        ({"x-api-key": b"\xff"}, 401),
    ],
)
def test_ways_to_send_a_key(guarded, headers, status):
    for path in ("/v1/completions", "/llm/v1/completions"):
        assert guarded.post(path, json=COMPLETION, headers=headers).status_code == status


def test_the_refusal_is_in_the_routes_dialect(guarded):
    client = openai.OpenAI(base_url=f"{guarded.base_url}/v1", api_key="wrong")
    with client, pytest.raises(openai.AuthenticationError, match="API key") as refusal:
        client.models.list()
    assert refusal.value.response.headers["www-authenticate"] == "Bearer"
    for path in ("/", "/generate", "/llm/generate_stream"):
        assert guarded.post(path).json()["error_type"] == "unauthorized"


def test_the_refusal_comes_before_the_body(guarded):
    with socket.create_connection(("127.0.0.1", guarded.base_url.port), 30) as connection:
        connection.sendall(b"POST /generate HTTP/1.1\r\nhost: test\r\ncontent-length: 99\r\n\r\n")
        assert connection.recv(1024).startswith(b"HTTP/1.1 401")


def test_the_key_reaches_neither_an_open_route_nor_the_engine(guarded, guarded_folder):
    engine = psutil.Process(int((guarded_folder / "engine.pid").read_text()))
    seen = [guarded.request(*route).text for route in OPEN_ROUTES]
    seen += [*engine.cmdline(), (guarded_folder / "journal.jsonl").read_text()]
    assert not [text for text in seen if KEY in text]


def test_cors_is_closed_by_default(fake_server):
    asking = {"origin": ORIGIN, "access-control-request-method": "POST"}
    for method in ("OPTIONS", "GET"):
        reply = fake_server.http.request(method, "/v1/models", headers=asking)
        assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize(("origin", "allowed"), [(ORIGIN, ORIGIN), ("https://else.example", None)])
def test_cors_opens_to_listed_origins_with_no_key_in_the_preflight(guarded, origin, allowed):
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key",
    }
    replies = [
        guarded.options("/v1/completions", headers={"origin": origin} | asking),
        guarded.post("/v1/completions", json=COMPLETION, headers={"origin": origin} | BEARER),
        guarded.post("/v1/completions", json=COMPLETION, headers={"origin": origin}),
    ]
    assert [reply.status_code for reply in replies] == [200 if allowed else 400, 200, 401]
    assert {reply.headers.get("access-control-allow-origin") for reply in replies} == {allowed}


def test_a_request_over_the_limit_gets_429_until_a_disconnect_makes_room(guarded):
    endless = COMPLETION | {"seed": fake_engine.HANG, "stream": True}
    with guarded.stream("POST", "/v1/completions", json=endless, headers=BEARER):
        wait_for(lambda: running(guarded))
        reply = guarded.post("/generate", json={"inputs": "a"}, headers=BEARER)
        assert (reply.status_code, reply.json()["error_type"]) == (429, "overloaded")
        assert reply.headers["retry-after"] == "1"
        assert guarded.post("/tokenize", json={"inputs": "a"}, headers=BEARER).status_code == 200
    wait_for(lambda: not running(guarded))
    for _ in range(20):
        assert guarded.post("/v1/completions", json=COMPLETION, headers=BEARER).status_code == 200


def test_the_limits_on_prompts_and_bodies(guarded):
    def complete(**fields):
        return guarded.post("/v1/completions", json=fields, headers=BEARER)

    assert complete(prompt=[9] * 8).json()["usage"]["completion_tokens"] == 16
    assert "at most 8 tokens, and this one has 9" in complete(prompt=[9] * 9).text
    cut = complete(prompt=[9] * 20, truncate_prompt_tokens=-1)
    assert cut.json()["usage"]["prompt_tokens"] == 8
    assert "over 2000 bytes" in complete(prompt="a" * 2000).text
    info = guarded.get("/info").json()
    assert (info["max_input_tokens"], info["max_concurrent_requests"]) == (8, 1)


BROKEN_TOKENIZER = """
from redshard_router.text.tokenizer import Tokenizer
def encode(self, text, works=Tokenizer.encode, **how):
    try:
        return works(self, text, **how) if "break" not in text else {}[text]
    except KeyError as error:
        raise RuntimeError(f"cannot encode {text}") from error
Tokenizer.encode = encode
"""


def test_no_prompt_is_logged_however_its_request_ends(folder):
    chat = {"messages": [{"role": "user", "content": PRIVATE}], "max_tokens": 4}
    cases = [
        ("/v1/chat/completions", chat, 200),
        ("/v1/chat/completions", chat | {"stream": True, "seed": fake_engine.FAIL}, 200),
        ("/v1/chat/completions", chat | {"seed": fake_engine.FAIL}, 500),
        ("/v1/chat/completions", {"messages": [{"role": PRIVATE}]}, 400),
        ("/v1/completions", {"prompt": f"{PRIVATE} " * 300}, 400),
        ("/v1/completions", {"prompt": "a", "guided_regex": f"({PRIVATE}"}, 400),
        ("/v1/completions", {"prompt": f"break {PRIVATE}"}, 500),
        ("/generate_stream", {"inputs": f"break {PRIVATE} " * 200}, 424),
        ("/tokenize", {"prompt": f"break {PRIVATE}"}, 500),
        (f"/{PRIVATE}?prompt={PRIVATE}", {}, 404),
    ]
    with serve(folder, prelude=BROKEN_TOKENIZER) as http:
        for path, body, status in cases:
            # The server drops a connection after an unforeseen error.
            reply = http.post(path, json=body, headers={"connection": "close"})
            assert reply.status_code == status, (path, reply.text)
        assert http.post("/generate", content=f'{{"inputs": "{PRIVATE}').status_code == 422
        with socket.create_connection(("127.0.0.1", http.base_url.port), 30) as connection:
            connection.sendall(f"{PRIVATE} is not HTTP\r\n\r\n".encode())
            assert connection.recv(1024).startswith(b"HTTP/1.1 400")
    assert PRIVATE not in log(folder)
    assert "KeyError (text withheld)" in log(folder)
    assert "RuntimeError (text withheld)" in log(folder)
    assert "in encode" in log(folder)


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("the certificate is made with openssl")
    folder = tmp_path_factory.mktemp("pems")
    for command in (
        "genpkey -algorithm ed25519 -out key",
        "genpkey -algorithm ed25519 -out other",
        "pkey -in key -aes256 -passout pass:word -out locked",
        "req -x509 -key key -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -out cert",
    ):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


def test_tls_serves_streams_and_sees_disconnects(folder, pems):
    flags = ["--ssl-certfile", pems / "cert", "--ssl-keyfile", pems / "key"]
    trust = ssl.create_default_context(cafile=pems / "cert")
    with serve(folder, *flags, env={"VLLM_API_KEY": KEY}, verify=trust) as http:
        assert http.base_url.scheme == "https"
        assert http.post("/v1/completions", json=COMPLETION).status_code == 401
        endless = COMPLETION | {"seed": fake_engine.HANG, "stream": True}
        with http.stream("POST", "/v1/completions", json=endless, headers=BEARER) as reply:
            lines = reply.iter_lines()
            assert '"text":"one"' in next(lines)
            wait_for(lambda: running(http))
        wait_for(lambda: not running(http))
        with pytest.raises(httpx.TransportError):
            http.get(f"http://127.0.0.1:{http.base_url.port}/health")
    assert len(log(folder).splitlines()) == 1


@pytest.mark.parametrize(
    ("cert", "key", "cause"),
    [
        ("absent", "key", "cannot read --ssl-certfile"),
        ("cert", "absent", "cannot read --ssl-keyfile"),
        ("key", "key", "is not a PEM certificate and its key"),
        ("cert", "other", "KEY_VALUES_MISMATCH"),
        ("cert", "locked", "is encrypted"),
    ],
)
def test_a_bad_certificate_is_refused_before_the_model_loads(folder, pems, cert, key, cause):
    flags = ["--port", "0", "--ssl-certfile", pems / cert, "--ssl-keyfile", pems / key]
    assert start(folder, "serve", folder, *flags).wait(60) == 1
    (line,) = log(folder).splitlines()
    assert cause in line
    assert not (folder / "engine.pid").exists()
