"""A real etcd, kube-apiserver and kube-controller-manager, in a network with no route out.

There is no container runtime, and the one Node is only a record. A test either reports pods as
ready, as a kubelet would, or has node.py run them.
"""

import contextlib
import itertools
import json
import os
import shutil
import ssl
import subprocess

import httpx
import pytest

from tests.support.hosts import network
from tests.support.serving import PATIENCE_S, ROOT, wait_until
from tests.support.tls import certificate

TOOLS = ROOT / ".tools/kubernetes"
_PACKAGES = ("kubernetes-server=1.34", "kubernetes-client=1.34", "etcd")
_PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl")
_URL = "https://127.0.0.1:6443"
_TOKEN = "only-for-this-test"
_GROUPS = {"deployments": "apis/apps", "endpointslices": "apis/discovery.k8s.io"}
_SERVICE_LABEL = "kubernetes.io/service-name"
_CONTROLLERS = (
    "deployment,replicaset,serviceaccount,endpointslice,disruption,horizontalpodautoscaling"
)


def install():
    if all((TOOLS / "bin" / name).exists() for name in _PROGRAMS):
        return
    if not shutil.which("micromamba"):
        pytest.skip(f"install micromamba, or {', '.join(_PACKAGES)} from conda-forge in {TOOLS}")
    channel = ["--override-channels", "--channel", "conda-forge"]
    command = ["micromamba", "create", "--yes", "--prefix", TOOLS, *channel, *_PACKAGES]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"micromamba could not install Kubernetes: {done.stderr[-500:]}")


class ControlPlane(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.namespace = None
        self._addresses = (f"10.1.{n // 200}.{n % 200 + 1}" for n in itertools.count())
        self._env = {
            "PATH": f"{TOOLS / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(folder),
            "KUBECONFIG": str(folder / "kubeconfig"),
        }

    def boot(self):
        """Until the end, this thread is in the new network too."""
        self.network = self.enter_context(network())
        self._write_credentials()
        self.api = self.enter_context(
            httpx.Client(
                base_url=_URL,
                headers={"authorization": f"Bearer {_TOKEN}"},
                verify=ssl.create_default_context(cafile=self.folder / "cert.pem"),
                timeout=PATIENCE_S,
                trust_env=False,
            )
        )
        self.start("etcd", "--data-dir=etcd")
        self.start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--tls-cert-file=cert.pem",
            "--tls-private-key-file=key.pem",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://localhost",
            "--service-account-key-file=accounts.pem",
            "--service-account-signing-key-file=accounts.pem",
            "--service-cluster-ip-range=10.0.0.0/16",
        )
        wait_until(lambda: not self.shell("kubectl get --raw /readyz").returncode, "it is ready")
        node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node"}}
        self.kubectl("create -f -", json.dumps(node))
        self.start(
            "kube-controller-manager",
            "--kubeconfig=kubeconfig",
            f"--controllers={_CONTROLLERS}",
            "--leader-elect=false",
            "--secure-port=0",
            "--horizontal-pod-autoscaler-sync-period=1s",
        )

    def _write_credentials(self):
        certificate(self.folder, "127.0.0.1")
        self.shell("openssl genrsa -out accounts.pem 2048").check_returncode()
        (self.folder / "tokens.csv").write_text(f"{_TOKEN},admin,admin,system:masters\n")
        cluster = {"server": _URL, "certificate-authority": "cert.pem"}
        kubeconfig = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": _TOKEN}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        (self.folder / "kubeconfig").write_text(json.dumps(kubeconfig))

    def start(self, *command):
        """Runs a program in the network until the end. Its log is in the folder."""
        with open(self.folder / f"{os.path.basename(command[0])}.log", "a") as log:
            process = subprocess.Popen(
                command, cwd=self.folder, env=self._env, stdout=log, stderr=log
            )
        self.callback(process.wait)
        self.callback(process.kill)

    def shell(self, command, text=None, env=None):
        return subprocess.run(
            ["sh", "-c", command],
            cwd=self.folder,
            env=self._env | (env or {}),
            input=text or "",
            capture_output=True,
            text=True,
        )

    def kubectl(self, arguments, text=None):
        done = self.shell(f"kubectl {arguments}", text)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def ask(self, method, path, body=None, **options):
        """`path` is within the namespace. Much cheaper than kubectl, for what is polled."""
        group = _GROUPS.get(path.partition("/")[0], "api")
        url = f"/{group}/v1/namespaces/{self.namespace}/{path}"
        reply = self.api.request(method, url, json=body, **options)
        assert reply.is_success, reply.text
        return reply.json()

    def get(self, path):
        found = self.ask("GET", path)
        return found.get("items", found)

    def endpoints(self):
        """The addresses of each Service's ready pods."""
        found = {}
        for each in self.get("endpointslices"):
            addresses = found.setdefault(each["metadata"]["labels"][_SERVICE_LABEL], set())
            for endpoint in each["endpoints"] or ():
                if endpoint["conditions"]["ready"]:
                    addresses.update(endpoint["addresses"])
        return found

    def enter_namespace(self, name, pod_security="baseline"):
        self.kubectl(f"create namespace {name}")
        labels = (f"pod-security.kubernetes.io/{m}={pod_security}" for m in ("enforce", "warn"))
        self.kubectl(f"label namespace {name} {' '.join(labels)}")
        self.kubectl(f"config set-context --current --namespace {name}")
        self.namespace = name

    def apply(self, text):
        """An unknown field, or any warning such as of a deprecated API, is an error."""
        return self.shell("kubectl apply --validate=strict --warnings-as-errors -f -", text)

    def pods(self, name):
        """Not those that have been told to end, which no kubelet will remove."""
        pods = self.get(f"pods?labelSelector=app.kubernetes.io/name={name}")
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    def bind(self, pod):
        name = pod["metadata"]["name"]
        binding = {"metadata": {"name": name}, "target": {"name": "node"}}
        self.ask("POST", f"pods/{name}/binding", binding)

    def report(self, pod, address, is_ready, since):
        ready = {"type": "Ready", "status": str(is_ready), "lastTransitionTime": f"{since:%FT%TZ}"}
        status = {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]}
        patch = {"status": status | {"conditions": [ready]}}
        headers = {"content-type": "application/merge-patch+json"}
        self.ask("PATCH", f"pods/{pod['metadata']['name']}/status", patch, headers=headers)

    def pretend_ready(self, pod, since):
        address = next(self._addresses)
        self.bind(pod)
        self.report(pod, address, True, since)
        return address
