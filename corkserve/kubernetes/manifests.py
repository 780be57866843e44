"""The objects of a release. Each workload gets a Service, a Deployment, an autoscaler and a budget.

No object names a namespace, and hosts are short names, so `kubectl --namespace` decides.
"""

from __future__ import annotations

import math
import ssl
from collections.abc import Iterator, Mapping
from typing import Any

from corkserve.configuration.arguments import as_variable
from corkserve.dispatcher.scaling import TARGET_LOAD
from corkserve.kubernetes.overrides import TLS_FOLDER
from corkserve.kubernetes.release import GRPC_PORT, PORT, Release, Workload
from corkserve.observability.metrics import LOAD_METRIC
from corkserve.runners.processes.supervised_process import HOOKS_S

# A new runner is of use only once its callers have found it. The cluster's DNS may give the old
# answer for 30 s, and they ask again a few seconds later. Until then the old pod must stay.
_DISCOVERY_S = 40
_API_DISCOVERY_S = 10  # For proxies and load balancers.
_MAX_WINDOW_S = 3600  # The longest that an autoscaler accepts.
_CONTAINER = "corkserve"
_STARTUP_S = 1800  # For imports and `on_deployment` hooks. A pod is alive while its model loads.
_STOP_STAGES = 3  # Listeners, workers and the planner stop in turn, each with its hooks.
_EXIT_S = 5
_GPU = "nvidia.com/gpu"


def manifests(release: Release) -> Iterator[dict[str, Any]]:
    kinds = (
        ("v1", "Service", _service),
        ("apps/v1", "Deployment", _deployment),
        ("autoscaling/v2", "HorizontalPodAutoscaler", _autoscaler),
        ("policy/v1", "PodDisruptionBudget", _disruption_budget),
    )
    for workload in release.workloads:
        for version, kind, spec in kinds:
            yield {
                "apiVersion": version,
                "kind": kind,
                "metadata": {"name": workload.name, "labels": _labels(release, workload)},
                "spec": spec(release, workload),
            }


def _selector(release: Release, workload: Workload) -> dict[str, str]:
    return {"app.kubernetes.io/instance": release.name, "app.kubernetes.io/name": workload.name}


def _labels(release: Release, workload: Workload) -> dict[str, str]:
    component = "runner" if workload.runner else "api-server"
    return {
        **_selector(release, workload),
        "app.kubernetes.io/component": component,
        "app.kubernetes.io/managed-by": "corkserve",
    }


def _service(release: Release, workload: Workload) -> dict[str, Any]:
    selector = _selector(release, workload)
    if workload.runner:
        # Headless: callers connect to every pod and pick one for each request. The RPC is not
        # HTTP, and the port's name keeps a service mesh from reading it as HTTP.
        port = {"name": "tcp-link", "port": PORT, "targetPort": PORT}
        return {"clusterIP": "None", "selector": selector, "ports": [port]}
    number = release.server.http.port or PORT
    ports = [{"name": _scheme(release), "port": number, "targetPort": PORT}]
    if (grpc_port := release.server.grpc_port) is not None:
        name = "https-grpc" if release.server.ssl.enabled else "grpc"  # A mesh goes by the name.
        ports.append({"name": name, "port": grpc_port or GRPC_PORT, "targetPort": GRPC_PORT})
    return {"selector": selector, "ports": ports}


def _deployment(release: Release, workload: Workload) -> dict[str, Any]:
    """It has no `replicas`: each `kubectl apply` would undo what the autoscaler had decided."""
    return {
        "selector": {"matchLabels": _selector(release, workload)},
        "strategy": {
            "type": "RollingUpdate",
            "rollingUpdate": {"maxUnavailable": 0, "maxSurge": "25%"},
        },
        "minReadySeconds": _DISCOVERY_S if workload.runner else _API_DISCOVERY_S,
        "progressDeadlineSeconds": 2 * _STARTUP_S,  # The image's pull and the model's load too.
        "template": _pod_template(release, workload),
    }


def _autoscaler(release: Release, workload: Workload) -> dict[str, Any]:
    spec = {
        "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": workload.name},
        "minReplicas": workload.size.min_pods,
        "maxReplicas": workload.size.max_pods,
        "metrics": list(_metrics(workload)),
    }
    if workload.runner:
        window_s = min(math.ceil(workload.runner.scale_down_delay_s), _MAX_WINDOW_S)
        spec["behavior"] = {"scaleDown": {"stabilizationWindowSeconds": window_s}}
    return spec


def _metrics(workload: Workload) -> Iterator[dict[str, Any]]:
    """With both, the one that asks for more pods wins."""
    if workload.scales_on_load:
        # The rule in deploy/kubernetes gives each pod the mean load of its workers.
        load = {"type": "AverageValue", "averageValue": _thousandths(TARGET_LOAD)}
        yield {"type": "Pods", "pods": {"metric": {"name": LOAD_METRIC}, "target": load}}
    if workload.scales_on_cpu:
        # Of our container alone, so that an injected sidecar does not count.
        cpu = {"type": "Utilization", "averageUtilization": round(100 * TARGET_LOAD)}
        resource = {"name": "cpu", "container": _CONTAINER, "target": cpu}
        yield {"type": "ContainerResource", "containerResource": resource}


def _disruption_budget(release: Release, workload: Workload) -> dict[str, Any]:
    """Drains take one pod at a time. `minAvailable` would block them for ever on a single pod."""
    return {
        "selector": {"matchLabels": _selector(release, workload)},
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }


def _pod_template(release: Release, workload: Workload) -> dict[str, Any]:
    labels = _labels(release, workload)
    drain_s = release.server.graceful_shutdown_s + _STOP_STAGES * HOOKS_S
    spec = {
        "terminationGracePeriodSeconds": math.ceil(
            release.server.shutdown_delay_s + drain_s + _EXIT_S
        ),
        # If true, each Service in the namespace sets variables such as CORKSERVE_PORT=tcp://...
        "enableServiceLinks": False,
        "automountServiceAccountToken": False,
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
        "topologySpreadConstraints": [_spread(labels)],
        "containers": [_container(release, workload)],
    }
    if volumes := list(_volumes(release, workload)):
        spec["volumes"] = [volume for volume, _ in volumes]
    if workload.size.gpus:
        spec["tolerations"] = [{"key": _GPU, "operator": "Exists", "effect": "NoSchedule"}]
    metadata = {"labels": labels}
    if release.server.metrics.enabled:
        metadata["annotations"] = {
            "prometheus.io/scrape": "true",
            "prometheus.io/scheme": _scheme(release),
            "prometheus.io/port": str(PORT),
            "prometheus.io/path": "/metrics",
        }
    return {"metadata": metadata, "spec": spec}


def _scheme(release: Release) -> str:
    return "https" if release.server.ssl.enabled else "http"


def _thousandths(amount: float) -> str:
    count = max(1, round(1000 * amount))
    return f"{count}m" if count % 1000 else str(count // 1000)


def _container(release: Release, workload: Workload) -> dict[str, Any]:
    ports = [{"name": "corkserve", "containerPort": PORT}]
    if release.server.grpc_port is not None and not workload.runner:
        ports.append({"name": "grpc", "containerPort": GRPC_PORT})
    container = {
        "name": _CONTAINER,
        "image": release.image,
        "command": ["corkserve"],
        "args": [_literal(argument) for argument in workload.arguments],
        "env": list(_variables(release, workload)),
        "ports": ports,
        "resources": _resources(workload),
        "startupProbe": _probe(release, workload, "/livez", 2, _STARTUP_S // 2),
        "readinessProbe": _probe(release, workload, "/readyz", 2, 3),
        "livenessProbe": _probe(release, workload, "/livez", 10, 6),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    if volumes := list(_volumes(release, workload)):
        mounts = [{"name": volume["name"], "mountPath": path} for volume, path in volumes]
        container["volumeMounts"] = mounts
    return container


def _spread(labels: Mapping[str, str]) -> dict[str, Any]:
    """Spreads the pods over nodes, so that losing one node does not lose them all."""
    return {
        "topologyKey": "kubernetes.io/hostname",
        "maxSkew": 1,
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": labels},
    }


def _volumes(release: Release, workload: Workload) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields each volume with the path that it is mounted at."""
    if workload.runner:  # A container's own has 64 MiB, too little for torch's and NCCL's buffers.
        yield {"name": "shm", "emptyDir": {"medium": "Memory"}}, "/dev/shm"
    if release.tls_files:
        # Listed, so that a missing file is an event that names it, and no crash loop.
        items = [{"key": file, "path": file} for file in release.tls_files]
        secret = {"secretName": release.tls_secret_name, "items": items}
        yield {"name": "tls", "secret": secret}, TLS_FOLDER


def _variables(release: Release, workload: Workload) -> Iterator[dict[str, Any]]:
    yield {"name": "CORKSERVE_CONFIG_OVERRIDES", "value": _literal(release.overrides)}
    for name, value in as_variable(release.arguments).items():
        yield {"name": name, "value": _literal(value)}
    if not workload.size.gpus:  # CUDA images would otherwise show it all of its node's GPUs.
        yield {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}
    for name in workload.secrets:
        reference = {"name": release.secret_name, "key": name}
        yield {"name": name, "valueFrom": {"secretKeyRef": reference}}


def _literal(text: str) -> str:
    """The kubelet expands `$(NAME)` in arguments and values, and turns `$$` into `$`."""
    return text.replace("$", "$$")


def _resources(workload: Workload) -> dict[str, Any]:
    size = workload.size
    requests = {"cpu": _thousandths(size.cpu)}
    if size.memory_bytes:
        mebibytes = math.ceil(size.memory_bytes / 2**20)
        requests["memory"] = f"{mebibytes}Mi" if mebibytes % 1024 else f"{mebibytes // 1024}Gi"
    if size.gpus:
        requests[_GPU] = str(size.gpus)
    # CPU has no limit: throttling stalls a batch halfway, and thread counts follow `requests`.
    # An API server's memory has none, since it depends on the user's imports and on the bodies.
    limits = {name: amount for name, amount in requests.items() if name != "cpu"}
    return {"requests": requests} | ({"limits": limits} if limits and workload.runner else {})


def _probe(
    release: Release, workload: Workload, path: str, period_s: int, failures: int
) -> dict[str, Any]:
    server = release.server
    check: dict[str, Any] = {
        "httpGet": {"path": path, "port": PORT, "scheme": _scheme(release).upper()}
    }
    if server.ssl.enabled and server.ssl.cert_reqs == ssl.CERT_REQUIRED and not workload.runner:
        check = {"tcpSocket": {"port": PORT}}  # The kubelet has no client certificate to show.
    return {
        **check,
        "periodSeconds": period_s,
        "timeoutSeconds": math.ceil(server.runner_probe.timeout_s) + 4,
        "failureThreshold": failures,
    }
