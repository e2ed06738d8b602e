import os
import re
import shutil
import socket
import subprocess

import pytest
from vista3d_trt import InputError
from vista3d_trt.scripts.server import app
from vista3d_trt.scripts.server.accounts import is_own_account
from vista3d_trt.scripts.server.options import ServerOptions

from tests.server.running import files, serving

TOKEN = "a-long-secret"
NOBODY = 65534


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "rebound.example"}, 400),
        ({"Host": "localhost.example"}, 400),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:9"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
def test_another_web_page_cannot_use_the_server(http, headers, status):
    assert http.get("/api/info", headers=headers).status_code == status


def test_a_token_guards_all_but_the_page_and_health_and_a_proxys_name_is_known(model, tmp_path):
    with serving(model, tmp_path, token=TOKEN, public_names=("ct.example",)) as http:
        public = {"/auth/", "/auth/token", "/v1/health/live", "/v1/health/ready"}
        for path, methods in http.get("/openapi.json").json()["paths"].items():
            for method in methods if path not in public else ():
                assert http.request(method, path, headers={"Authorization": "Bearer wrong"}).status_code == 401
        assert http.get("/v1/health/ready").json() == {"status": "ready"}
        through_proxy = {"Authorization": f"Bearer {TOKEN}", "Host": "ct.example", "Origin": "https://ct.example"}
        assert http.get("/api/info", headers=through_proxy).status_code == 200
        assert http.get("/page/..%2Fapp.py").status_code == 404


@pytest.mark.parametrize(
    "reach", [{"host": "0.0.0.0"}, {"host": ""}, {"host": "gpu-box"}, {"public_names": ("ct.example",)}]
)
def test_a_server_that_others_can_reach_needs_a_token_or_a_waiver(tmp_path, reach):
    with pytest.raises(InputError, match="--no-token"):
        ServerOptions(tmp_path, **reach)
    ServerOptions(tmp_path, token=TOKEN, **reach)
    ServerOptions(tmp_path, no_token=True, **reach)


def curl_as(account, url, *words):
    command = ["curl", "-q", "-s", "--noproxy", "*", "-o", "/dev/null", "-w", "%{http_code}", *words, url]
    return subprocess.run(command, user=account, cwd="/", capture_output=True, text=True).stdout


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("curl"), reason="needs curl, and root to be another account")
def test_without_a_token_only_the_starting_account_gets_in(http, model, scan, tmp_path):
    http.put("/datastore/?image=ct", files=files(scan)).raise_for_status()
    url = f"{http.server.url}/datastore/image?image=ct"
    assert curl_as(None, url) == "200"
    assert curl_as(NOBODY, url) == "403"
    with socket.create_connection((http.base_url.host, http.base_url.port)) as own:
        assert curl_as(NOBODY, url, "-H", f"X-Forwarded-For: 127.0.0.1:{own.getsockname()[1]}") == "403"
    assert curl_as(NOBODY, f"{http.server.url}/v1/health/live") == "200"
    for options in ({"token": TOKEN}, {"no_token": True}):
        with serving(model, tmp_path, **options) as shared:
            assert curl_as(NOBODY, f"{shared.server.url}/info/", "-H", f"Authorization: Bearer {TOKEN}") == "200"


@pytest.mark.parametrize(("host", "family"), [("127.0.0.1", socket.AF_INET), ("::1", socket.AF_INET6)])
def test_a_connection_is_ours_only_while_it_is_open(host, family):
    try:
        listener = socket.create_server((host, 0), family=family)
    except OSError:
        pytest.skip(f"this machine has no {host}")
    with listener:
        server = listener.getsockname()[:2]
        with socket.create_connection(server) as connection:
            client = connection.getsockname()[:2]
            assert is_own_account(client, server)
        assert not is_own_account(client, server)
        assert not is_own_account(server, (host, 9))


def test_where_accounts_cannot_be_told_apart_the_server_makes_a_token(model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(app, "can_tell_accounts", lambda: False)
    with serving(model, tmp_path) as http:
        token = re.search(r"need the token (\S+)", caplog.text)[1]
        assert http.get("/api/info").status_code == 401
        assert http.get("/api/info", headers={"Authorization": f"Bearer {token}"}).status_code == 200
