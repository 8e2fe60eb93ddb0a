import json
import socket
import ssl
import subprocess
import urllib.request

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

import stopline
from service.errors import CallError, CannotStart
from service.network.callers import Callers
from stopline import Start
from stopline.v1 import generation_pb2 as pb
from tests.end_to_end.web import CHATS, COMPLETIONS, ask
from tests.running import STOPLINE, eventually, serving
from tests.workloads import free_port

SHORT = Start(prompt="A shared prefix that fills more than one block.", stopping={"max_tokens": 2, "ignore_eos": True})
SHORT_BODY = {"prompt": SHORT.prompt, "max_tokens": 2}
TOKENS = "# Who may call\nsearch search-secret\nbilling billing-secret  # rotated yearly\n"


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("pki"), trustme.CA()
    own = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    own.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    own.private_key_pem.write_to_path(folder / "key.pem")
    authority.private_key_pem.write_to_path(folder / "other-key.pem")
    return folder, authority


def credentials(authority, own=None):
    pair = (own.private_key_pem.bytes(), own.cert_chain_pems[0].bytes()) if own else ()
    return grpc.ssl_channel_credentials(authority.cert_pem.bytes(), *pair)


def code_for(address, **options):
    with stopline.Client(address, patience=0, **options) as client:
        try:
            client.complete(SHORT)
        except stopline.Error as error:
            return error.code.name
    return "OK"


def test_tls_covers_both_ports_and_leaves_the_probe_port_plain(tiny_llama, pki):
    (folder, authority), probe = pki, free_port()
    flags = ("--tls-cert", folder / "cert.pem", "--tls-key", folder / "key.pem", "--probe-port", probe)
    with serving(tiny_llama, *flags) as server:
        assert code_for(server.address, tls=credentials(authority)) == "OK"
        assert code_for(server.address) == "UNAVAILABLE"
        with pytest.raises(OSError):  # noqa: PT011
            server.get("/health")
        context = ssl.create_default_context(cafile=folder / "ca.pem")
        assert urllib.request.urlopen(f"https://127.0.0.1:{server.http_port}/health", context=context).status == 200
        assert urllib.request.urlopen(f"http://127.0.0.1:{probe}/health").status == 200


def test_a_request_that_the_http_library_cannot_read_ends_only_its_connection(llama):
    with socket.create_connection(("127.0.0.1", llama.http_port)) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nHost: a\r\nUpgrade: h2c\r\nHTTP2-Settings: a\r\n\r\n")
        while connection.recv(4096):
            pass
    assert llama.get("/health") == "ok\n"


def test_mutual_tls_admits_only_signed_clients_and_names_them(tiny_llama, pki):
    (folder, authority), probe = pki, free_port()
    flags = ("--tls-cert", folder / "cert.pem", "--tls-key", folder / "key.pem", "--tls-client-ca", folder / "ca.pem")
    with serving(tiny_llama, *flags, "--probe-port", probe) as server:
        assert code_for(server.address, tls=credentials(authority, authority.issue_cert("search.internal"))) == "OK"
        assert code_for(server.address, tls=credentials(authority)) == "UNAVAILABLE"
        assert (
            code_for(server.address, tls=credentials(authority, trustme.CA().issue_cert("stranger"))) == "UNAVAILABLE"
        )
        context = ssl.create_default_context(cafile=folder / "ca.pem")
        with pytest.raises(OSError):  # noqa: PT011
            urllib.request.urlopen(f"https://127.0.0.1:{server.http_port}/metrics", context=context)
        authority.issue_cert("search.internal").configure_cert(context)
        url = f"https://127.0.0.1:{server.http_port}{COMPLETIONS}"
        assert urllib.request.urlopen(url, json.dumps(SHORT_BODY).encode(), context=context).status == 200
        server.http_port = probe
        assert server.metric("stopline_finished_by_caller_total", caller="search.internal") == 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tls-cert cert.pem", "needs both"),
        ("--tls-cert cert.pem --tls-key missing.pem", "--tls-key: cannot read"),
        ("--tls-cert cert.pem --tls-key other-key.pem", "not that certificate's"),
        ("--tls-cert cert.pem --tls-key key.pem --tls-client-ca key.pem", "no PEM certificate"),
        ("--token-file missing", "--token-file: cannot read"),
        ("--request-log missing/requests.jsonl", "--request-log: cannot write"),
    ],
)
def test_a_bad_file_stops_the_server_with_one_line(pki, tiny_llama, flags, cause):
    command = [STOPLINE, "serve", "--model", tiny_llama, "--port", "0", "--http-port", "0", *flags.split()]
    result = subprocess.run(command, cwd=pki[0], capture_output=True, text=True, timeout=120)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert cause in result.stderr


def test_tokens_guard_every_method_and_can_be_rotated(tiny_llama, tmp_path):
    (file := tmp_path / "tokens").write_text(TOKENS)
    with serving(tiny_llama, "--token-file", file, "--log-format", "json") as server:
        unsigned = [
            server.stub.Generate(iter([pb.GenerateRequest(start=SHORT)])),
            server.stub.Complete.future(pb.CompleteRequest(start=SHORT)),
            server.stub.Describe.future(pb.DescribeRequest()),
            server.stub.Tokenize.future(pb.TokenizeRequest(start=SHORT)),
        ]
        assert [call.code().name for call in unsigned] == ["UNAUTHENTICATED"] * 4
        assert code_for(server.address, token="wrong-secret") == "UNAUTHENTICATED"
        assert health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest()).status == 1

        def cached_for(token):
            with stopline.Client(server.address, token=token, caller="billing") as client:
                return client.complete(SHORT).finish.usage.cached_prompt_tokens

        assert [cached_for(token) for token in ("search-secret", "search-secret", "billing-secret")] == [0, 32, 0]
        for method, path in (("POST", COMPLETIONS), ("POST", CHATS), ("GET", "/v1/models")):
            for headers in ({}, {"Authorization": "Bearer wrong-secret"}):
                refused = ask(server, path, SHORT_BODY, method=method, headers=headers)
                assert (refused.status, refused.headers["www-authenticate"]) == (401, "Bearer")
        signed = ask(server, COMPLETIONS, SHORT_BODY, headers={"Authorization": "Bearer search-secret"})
        assert signed.json["usage"]["prompt_tokens_details"] == {"cached_tokens": 32}
        assert server.metric("stopline_finished_by_caller_total", caller="search") == 3

        file.write_text("search newer-secret\n")
        eventually(lambda: code_for(server.address, token="search-secret") == "UNAUTHENTICATED")
        file.write_text("half a line of it\n")
        eventually(lambda: code_for(server.address, token="newer-secret") == "OK" and "keeping the" in server.log)
        assert "secret" not in server.log
        assert all(json.loads(line)["message"] for line in server.log.splitlines())


@pytest.mark.parametrize(
    "data",
    [
        TOKENS.encode("utf-8-sig"),
        TOKENS.encode("utf-16"),
        TOKENS.replace("\n", " \r\n\r\n").encode(),
        TOKENS.replace(" ", "\t").rstrip().encode(),
    ],
)
def test_a_token_file_as_people_save_it_reads_the_same(tmp_path, data):
    (file := tmp_path / "tokens").write_bytes(data)
    callers = Callers(file)
    assert callers.identify({"authorization": "bearer search-secret"}, None).name == "search"
    assert callers.identify({"authorization": "Bearer billing-secret"}, None).name == "billing"
    with pytest.raises(CallError):
        callers.identify({"authorization": "Bearer search"}, None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n# nobody\n", "has no tokens"),
        ("search,search-secret", "line 1 is not `name token`"),
        ('\nsearch "search-secret"', "line 2 is not `name token`"),
        ("analytics #1-secret", "line 1 has one word"),
        ("search search-secret\nanalytics \n", "line 2 has one word"),
        ("search short", "8 to 512"),
        ("one same-secret\ntwo same-secret", "line 2 gives"),
    ],
)
def test_a_doubtful_token_file_is_refused_without_quoting_it(tmp_path, text, cause):
    (file := tmp_path / "t").write_text(text)
    with pytest.raises(CannotStart, match=cause) as caught:
        Callers(file)
    assert "-secret" not in str(caught.value)
