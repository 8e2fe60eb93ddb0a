"""The install script, with the real pip and uv, against indexes of stand-in wheels on loopback.

The indexes are reached through a proxy of our own, since uv has the address of PyTorch's index built in.
"""

import http.server
import io
import os
import shutil
import ssl
import sys
import threading
import zipfile
from pathlib import Path

import pytest
import trustme
import uv

from scripts.install import GPU_DEVICES, uv_variables
from tests.ecosystem.installing import Environment
from tests.ecosystem.programs import ROOT, attempt

MIRROR = "https://mirror.test/simple"
PROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
[project]
name = "stopline"
dynamic = ["version"]
dependencies = ["torch"]
optional-dependencies = {dev = ["triton"]}
"""
BACKEND = """
import shutil
def build_editable(folder, *_, **__):
    shutil.copy("stopline-1-py3-none-any.whl", folder)
    return "stopline-1-py3-none-any.whl"
"""


def wheel(name, release, *needs):
    file, info = io.BytesIO(), f"{name}-{release}.dist-info"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {release}", "Provides-Extra: dev"]
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(f"{info}/METADATA", "\n".join(lines + [f"Requires-Dist: {need}" for need in needs]))
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        archive.writestr(f"{info}/RECORD", "")
    return f"{name}-{release}-py3-none-any.whl", file.getvalue()


USUAL = dict([wheel("torch", "2.0", "cuda", "triton"), wheel("cuda", "1"), wheel("triton", "1")])


class Indexes(http.server.BaseHTTPRequestHandler):
    """A proxy that itself answers for every host: as the mirror, or else as PyTorch's index."""

    def do_CONNECT(self):
        host = self.path.partition(":")[0]
        self.files = USUAL if host in MIRROR else self.server.pytorch
        if self.files == "silent":
            self.rfile.read()
            return
        self.send_response(200)
        self.end_headers()
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.server.authority.issue_cert(host).configure_cert(context)
        with context.wrap_socket(self.connection, server_side=True) as connection:
            self.rfile, self.wfile = connection.makefile("rb"), connection.makefile("wb")
            self.handle_one_request()

    def do_GET(self):
        name = self.path.rstrip("/").rpartition("/")[2].replace("%2B", "+")
        links = "".join(f'<a href="{file}">{file}</a>' for file in self.files if file.startswith(f"{name}-"))
        body = self.files.get(name, links.encode())
        self.send_response(200 if body else 404)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def install(tmp_path):
    (project := tmp_path / "project").mkdir()
    shutil.copytree(ROOT / "scripts", project / "scripts")
    name, data = wheel("stopline", "1", "torch", "triton; extra == 'dev'")
    (project / name).write_bytes(data)
    for name, text in {"pyproject.toml": PROJECT, "backend.py": BACKEND, "constraints.txt": "torch==2.0"}.items():
        (project / name).write_text(text)
    # The new environment borrows pip and uv from this one, so nothing is downloaded.
    environment, here = Environment(tmp_path / "venv"), Path(uv.__file__).parents[1]
    [packages] = environment.folder.glob("lib/*/site-packages")
    for path in [here / "pip", here / "uv", *here.glob("uv-*.dist-info")]:
        (packages / path.name).symlink_to(path)
    (environment.folder / "bin/uv").symlink_to(uv.find_uv_bin())
    (programs := tmp_path / "programs").mkdir()

    def install(pytorch, part="torch", has_gpu=False):
        if has_gpu:
            (programs / "nvidia-smi").touch(0o755)
        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Indexes) as proxy:
            proxy.pytorch, proxy.authority = pytorch, trustme.CA()
            proxy.authority.cert_pem.write_to_path(certificate := tmp_path / "ca.pem")
            settings = f"index-url = {MIRROR}\ncert = {certificate}\nproxy = http://127.0.0.1:{proxy.server_port}"
            (tmp_path / "pip.conf").write_text(f"[global]\n{settings}")
            threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
            variables = {"HOME": str(tmp_path), "PATH": str(programs), "PIP_CONFIG_FILE": str(tmp_path / "pip.conf")}
            done = attempt(environment.python, project / "scripts/install.py", part, env=variables)
            proxy.shutdown()
        assert done.returncode == 0, done.stderr
        names = {path.name.removesuffix(".dist-info") for path in packages.glob("*.dist-info") if not path.is_symlink()}
        return names - {"stopline-1"}, done.stderr

    return install


CPU = dict([wheel("torch", "2.0+cpu")])
CUDA_BUILD = {"torch-2.0", "cuda-1", "triton-1"}
# On a machine with a GPU, the script rightly ignores PyTorch's CPU index.
without_gpu = pytest.mark.skipif(any(map(os.path.exists, GPU_DEVICES)), reason="this machine has a GPU")


@without_gpu
def test_without_a_gpu_the_cpu_build_is_taken_and_the_development_tools_keep_it(install):
    assert install(CPU)[0] == {"torch-2.0+cpu"}
    assert install(CPU, "dev")[0] == {"torch-2.0+cpu", "triton-1"}


def test_torch_and_what_it_brings_can_be_left_for_later(install):
    assert install({}, "without-torch")[0] == set()
    assert install({})[0] == CUDA_BUILD


def test_with_a_gpu_the_default_build_is_taken(install):
    assert install(CPU, has_gpu=True)[0] == CUDA_BUILD


@without_gpu
@pytest.mark.parametrize("pytorch", [{}, pytest.param("silent", marks=pytest.mark.slow)], ids=["refusing", "silent"])
def test_an_index_that_does_not_give_the_cpu_build_leaves_the_default_and_says_so(install, pytorch):
    installed, said = install(pytorch)
    assert installed == CUDA_BUILD
    assert "did not give torch's CPU build" in said


@without_gpu
def test_a_cpu_build_of_another_version_is_taken_only_on_a_python_that_has_no_pins(install):
    installed, said = install(dict([wheel("torch", "1.9+cpu")]))
    pinned = sys.version_info < (3, 15)
    assert installed == (CUDA_BUILD if pinned else {"torch-1.9+cpu"})
    assert ("did not give torch's CPU build" in said) == pinned


def test_pips_variables_win_over_its_files_and_a_list_may_span_lines():
    listed = r""":env:.index-url='https://a.test/?k=v'
global.extra-index-url='\nhttps://b.test\nhttps://c.test'
global.index-url='https://d.test'
global.timeout='9'
"""
    assert uv_variables(listed) == {
        "UV_DEFAULT_INDEX": "https://a.test/?k=v",
        "UV_INDEX": "https://b.test https://c.test",
    }
