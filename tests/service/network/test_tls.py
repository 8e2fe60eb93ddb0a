import codecs

import trustme

from service.network.tls import read_tls
from service.settings import Settings


def test_grpc_is_given_a_certificate_without_its_byte_order_mark(tmp_path, monkeypatch):
    issued = trustme.CA().issue_cert("localhost")
    key, chain = issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes()
    (tmp_path / "key").write_bytes(codecs.BOM_UTF8 + key)
    (tmp_path / "cert").write_bytes(codecs.BOM_UTF8 + chain)
    monkeypatch.setattr("grpc.ssl_server_credentials", lambda pairs, *_: pairs)
    assert read_tls(Settings(tls_cert=tmp_path / "cert", tls_key=tmp_path / "key")).for_grpc == [(key, chain)]
