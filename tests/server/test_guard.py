import pytest
from vista3d_trt import InputError
from vista3d_trt.scripts.server.options import ServerOptions

from tests.server.running import serving

TOKEN = "a-long-secret"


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
