"""Stands in for prometheus-adapter: serves each pod's value in loads.json as a custom metric."""

import json
import ssl
import sys
from datetime import datetime, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

VERSION = "custom.metrics.k8s.io/v1beta2"
METRIC = "corkserve_worker_load_ratio"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        if path == f"/apis/{VERSION}":
            resource = {"name": f"pods/{METRIC}", "namespaced": True, "kind": "MetricValueList"}
            resources = [resource | {"verbs": ["get"]}]
            body = {"kind": "APIResourceList", "groupVersion": VERSION, "resources": resources}
        elif path.endswith(f"/{METRIC}"):
            items = [
                {
                    "describedObject": {"kind": "Pod", "name": pod},
                    "metric": {"name": METRIC},
                    "timestamp": f"{datetime.now(timezone.utc):%FT%TZ}",
                    "value": str(load),
                }
                for pod, load in json.loads(Path("loads.json").read_text()).items()
            ]
            body = {"kind": "MetricValueList", "apiVersion": VERSION, "items": items}
        else:
            self.send_error(404)
            return
        data = json.dumps(body).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert.pem", "key.pem")
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.serve_forever()
