"""Stands in for a node's kubelet, DNS and proxy, so that real controllers drive real servers.

Each pod's command runs on a host of its own, with the pod's variables, probes and grace
period. There is no image: its name is put in the variable IMAGE, and a folder is its WORKDIR.
"""

import base64
import collections
import math
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone

import httpx

from tests.kubernetes.printing import start
from tests.support.serving import PATIENCE_S, wait_until

_POLL_S = 0.25
_PROXY_LAG_S = 3
_DNS_LAG_S = 30  # The longest that CoreDNS's usual cache keeps an answer.


class Node:
    def __init__(self, cluster, folder):
        self.exit_codes = []  # Of the pods that were told to end.
        self._cluster, self._folder = cluster, folder
        self._history = collections.deque([(0, {})])  # When each Service had which endpoints.
        self._dns_is_late_from_s = math.inf
        self._leaving = {}  # An event for each pod.
        self._is_over = threading.Event()
        self._threads = ThreadPoolExecutor(64)
        self._http = httpx.Client(trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))

    def __enter__(self):
        self._work = [self._threads.submit(self._watch)]
        return self

    def __exit__(self, *_):
        self._is_over.set()
        self._threads.shutdown()
        self._http.close()
        for each in self._work:
            each.result()

    def delay_dns(self):
        self._dns_is_late_from_s = time.monotonic()

    def _endpoints(self, lag_s):
        then_s = time.monotonic() - lag_s
        return next(found for at_s, found in list(self._history) if at_s <= then_s)

    def client(self, service):
        wait_until(lambda: self._endpoints(_PROXY_LAG_S).get(service), "the proxy has a pod")
        return _Client(lambda: random.choice([*self._endpoints(_PROXY_LAG_S)[service]]))

    def _watch(self):
        cluster = self._cluster
        while not self._is_over.wait(_POLL_S):
            for pod in cluster.get("pods"):
                name = pod["metadata"]["name"]
                if name not in self._leaving:
                    self._leaving[name] = threading.Event()
                    cluster.bind(pod)
                    host = cluster.network.add_host()
                    self._work.append(self._threads.submit(self._run, pod, host))
                if "deletionTimestamp" in pod["metadata"]:
                    self._leaving[name].set()
            self._history.appendleft((time.monotonic(), cluster.endpoints()))
            lag_s = min(max(time.monotonic() - self._dns_is_late_from_s, 0), _DNS_LAG_S)
            for service, addresses in self._endpoints(lag_s).items():
                cluster.network.name(service, *addresses)

    def _run(self, pod, host):
        name, (container,) = pod["metadata"]["name"], pod["spec"]["containers"]
        env = host.env | {"IMAGE": container["image"]}
        options = {"env": env, "command": host.corkserve, "wait": False}
        with start(container, self._secrets(), self._folder, **options) as server:
            self._probe_until_leaving(pod, host.ip)
            if self._is_over.is_set():
                for number in (signal.SIGTERM, signal.SIGINT):  # The second ends it at once.
                    server.send_signal(number)
            else:
                server.send_signal(signal.SIGTERM)
                grace_s = pod["spec"]["terminationGracePeriodSeconds"]
                self.exit_codes.append(server.process.wait(grace_s))
                host.cut_off()
                self._cluster.ask("DELETE", f"pods/{name}", {"gracePeriodSeconds": 0})
            lines = (line for line in server.log.splitlines(True) if "' 200 " not in line)
            print(f"{name}\n{''.join(lines)}", end="")  # pytest shows it if the test has failed.

    def _probe_until_leaving(self, pod, ip):
        (container,) = pod["spec"]["containers"]
        readiness = container["readinessProbe"]
        has_started, is_ready, failures = False, False, 0
        self._cluster.report(pod, ip, is_ready, datetime.now(timezone.utc))
        leaving = self._leaving[pod["metadata"]["name"]]
        while not (leaving.wait(readiness["periodSeconds"]) or self._is_over.is_set()):
            if not (has_started := has_started or self._passes(container["startupProbe"], ip)):
                continue
            assert self._passes(container["livenessProbe"], ip) or self._is_over.is_set()
            failures = 0 if self._passes(readiness, ip) else failures + 1
            if failures == (readiness["failureThreshold"] if is_ready else 0):
                is_ready = not is_ready
                self._cluster.report(pod, ip, is_ready, datetime.now(timezone.utc))

    def _passes(self, probe, ip):
        url = "{scheme}://{ip}:{port}{path}".format(ip=ip, **probe["httpGet"])
        try:
            return self._http.get(url, timeout=probe["timeoutSeconds"]).is_success
        except httpx.TransportError:
            return False

    def _secrets(self):
        return {
            each["metadata"]["name"]: {
                key: base64.b64decode(value).decode() for key, value in each["data"].items()
            }
            for each in self._cluster.get("secrets")
        }


class _Client:
    """As through a ClusterIP: each thread stays with one pod until that closes its connection."""

    def __init__(self, pick_pod):
        self._pick_pod = pick_pod
        self._own = threading.local()

    def post(self, path, json):
        own = self._own
        if not hasattr(own, "http") or own.http.is_closed:
            url = f"http://{self._pick_pod()}:3000"
            own.http = httpx.Client(base_url=url, trust_env=False, timeout=PATIENCE_S)
        reply = own.http.post(path, json=json)
        if reply.headers.get("connection") == "close":
            own.http.close()
        return reply
