"""Small web servers on loopback, for the faults that a real store can't be made to show."""

import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from tests.support.seaweed import KEY, SECRET

KEYS = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}


@contextmanager
def serving(handler, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def certificate(folder):
    """A file with a certificate for 127.0.0.1, and a server's context that shows it."""
    cert, key = folder / "cert.pem", folder / "key.pem"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    about = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    subprocess.run([*command.split(), *about.split(), "-out", cert, "-keyout", key], check=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(cert, key)
    return cert, tls


@contextmanager
def flaky_bucket(folder, most=None, tls=None):
    """Serves the folder as an S3 bucket. Yields the variables that reach it, and its outages.

    The outages are a dict: how many more requests get a 503, by a text that their URL has.
    A connection is dropped after `most` bytes.
    """
    outages = {}

    def listed(file):
        about = f"<Size>{file.stat().st_size}</Size><ETag>{file.stat().st_mtime_ns}</ETag>"
        about += "<LastModified>2020-01-01T00:00:00Z</LastModified>"
        return f"<Contents><Key>{file.relative_to(folder)}</Key>{about}</Contents>"

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(404)

        def do_GET(self):
            for text, count in outages.copy().items():
                if count and text in self.path:
                    outages[text] = outages.get(text, 1) - 1
                    return self.send_error(503)
            start = int(self.headers.get("range", "0").removeprefix("bytes=").partition("-")[0])
            self.send_response(206 if start else 200)
            if "?" in self.path:
                (prefix,) = parse_qs(urlsplit(self.path).query).get("prefix", [""])
                files = filter(Path.is_file, (folder / prefix).rglob("*"))
                body = f"<R>{''.join(map(listed, files))}</R>".encode()
            else:
                body = (file := folder / self.path.split("/", 2)[2]).read_bytes()
                self.send_header("etag", file.stat().st_mtime_ns)
                self.send_header("last-modified", "Wed, 01 Jan 2020 00:00:00 GMT")
                self.send_header("content-range", f"bytes {start}-{len(body) - 1}/{len(body)}")
            self.send_header("content-length", len(body) - start)
            self.end_headers()
            return self.wfile.write(body[start:][:most])

        def log_message(self, *_):
            pass

    with serving(Handler, tls) as host:
        yield {"AWS_ENDPOINT_URL": f"http://{host}", **KEYS}, outages
