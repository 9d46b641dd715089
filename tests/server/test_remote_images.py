"""Address rules as pure functions, and fetching from servers that these tests start on loopback."""

import asyncio
import gzip
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from urllib.parse import quote, unquote

import pytest

from llava_trt.client.addresses import HostRules, is_public
from llava_trt.client.remote_images import fetch_image
from llava_trt.errors import UserError
from tests.server.support import error_of, image, serving, text_of
from tests.support import tiny

PICTURE = tiny.picture(3)


@pytest.mark.parametrize("address", ["93.184.216.34", "2606:4700::1111", "::ffff:93.184.216.34", "64:ff9b::5db8:d822"])
def test_public_addresses(address):
    assert is_public(ip_address(address))


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "100.64.0.1", "169.254.1.1", "224.0.0.1"),
        *("255.255.255.255", "::", "::1", "fe80::1", "fc00::1", "fec0::1", "ff0e::1"),
        *("::ffff:127.0.0.1", "::127.0.0.1", "64:ff9b::a00:1", "2002:7f00:1::", "2001::1"),
    ],
)
def test_other_addresses(address):
    assert not is_public(ip_address(address))


def test_names_and_networks():
    rules = HostRules.parse(["Pictures.Example.", "*.cdn.example", "10.0.0.0/24"])
    allowed = ["pictures.example", "PICTURES.example.", "a.b.cdn.example", "10.0.0.7"]
    refused = ["xpictures.example", "pictures.example.test", "cdn.example", "xcdn.example", "10.0.1.7", "93.184.216.34"]
    assert [host for host in allowed + refused if rules.allows_host(host)] == allowed
    assert [rules.allows_address(ip_address(text)) for text in ("10.0.0.7", "10.0.1.7", "::1")] == [True, False, False]
    anywhere = HostRules.parse(["*"])
    assert anywhere.allows_host("any.example")
    assert not anywhere.allows_address(ip_address("127.0.0.1"))


@pytest.mark.parametrize("entry", ["", "http://a.example", "a.example:80", "a.example/x", "*a.example", "a,b"])
def test_an_entry_that_is_no_host_is_refused(entry):
    with pytest.raises(UserError, match="is not a host"):
        HostRules.parse([entry])


class Pictures(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.hosts_asked.append(self.headers["Host"])
        _, kind, *rest = self.path.split("/")
        status, headers, chunks = {
            "picture": (200, {}, [PICTURE]),
            "missing": (404, {}, []),
            "to": (302, {"Location": unquote("".join(rest))}, []),
            "loop": (302, {"Location": "/loop"}, []),
            "declared": (200, {"Content-Length": str(2**40)}, []),
            "large": (200, {}, [bytes(2**16)] * 10),
            "packed": (200, {"Content-Encoding": "gzip"}, [gzip.compress(bytes(2**20))]),
            "slow": (200, {}, (time.sleep(0.05) or b"x" for _ in range(200))),
        }[kind]
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):
            for chunk in chunks:
                self.wfile.write(chunk)

    def log_message(self, *_):
        pass


@contextmanager
def picture_host(address):
    with ThreadingHTTPServer((address, 0), Pictures) as server:
        server.hosts_asked = []
        server.url = f"http://{address}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def host():
    with picture_host("127.0.0.1") as server:
        yield server


def fetch(url, allowed=("127.0.0.1",), seconds=20):
    return asyncio.run(fetch_image(url, "image 1", HostRules.parse(allowed), 2**17, seconds))


def test_urls_are_off_by_default(server, host):
    assert "--allow-image-host" in error_of(server.chat(image(f"{host.url}/picture")))["message"]
    assert host.hosts_asked == []


def test_a_schemas_reference_is_never_fetched(server, host):
    wanted = {"type": "json_schema", "json_schema": {"schema": {"$ref": f"{host.url}/picture"}}}
    assert "Cannot enforce" in error_of(server.chat(response_format=wanted))["message"]
    assert host.hosts_asked == []


def test_an_allowed_url_is_the_same_as_its_data_url(model, host, tmp_path):
    (tmp_path / "local.png").write_bytes(PICTURE)
    with serving(model, allow_image_host=["127.0.0.1"], max_body_mib=1) as server:
        assert text_of(server.chat(image(f"{host.url}/to/%2Fpicture"))) == text_of(server.chat(image(PICTURE)))
        together = server.chat(image(f"{host.url}/large/1"), image(f"{host.url}/large/2"))
        assert "image 2 would take over" in error_of(together)["message"]
        for local in ((tmp_path / "local.png").as_uri(), str(tmp_path / "local.png")):
            assert "must be a data URL" in error_of(server.chat(image(local)))["message"]


def test_a_name_does_not_open_a_private_address(host):
    url = f"http://localhost:{host.server_port}/picture"
    for allowed in (["localhost"], ["*"]):
        with pytest.raises(UserError, match="no public address"):
            fetch(url, allowed)
    assert host.hosts_asked == []
    assert fetch(url, ["localhost", "127.0.0.1"]) == PICTURE
    assert host.hosts_asked == [f"localhost:{host.server_port}"]


def test_a_redirect_is_checked_like_the_first_url(host, tmp_path):
    with picture_host("127.0.0.2") as other:
        url = f"{host.url}/to/{quote(f'{other.url}/picture', safe='')}"
        for allowed, words in ((["127.0.0.1"], "does not fetch"), (["127.0.0.1", "*"], "no public address")):
            with pytest.raises(UserError, match=words):
                fetch(url, allowed)
        assert other.hosts_asked == []
        assert fetch(url, ["127.0.0.0/30"]) == PICTURE
    with pytest.raises(UserError, match="must be a data URL"):
        fetch(f"{host.url}/to/{quote(tmp_path.as_uri(), safe='')}")


@pytest.mark.parametrize(
    ("path", "words"),
    [("missing", "status 404"), ("loop", "redirects more"), ("declared", "MiB left"), ("large", "MiB left")],
)
def test_a_bad_answer_is_refused(host, path, words):
    with pytest.raises(UserError, match=words):
        fetch(f"{host.url}/{path}")


def test_the_time_limit_covers_the_whole_download(host):
    with pytest.raises(UserError, match="--image-timeout"):
        fetch(f"{host.url}/slow", seconds=0.3)


def test_a_compressed_answer_is_not_unpacked(host):
    assert fetch(f"{host.url}/packed").startswith(b"\x1f\x8b")
