import os

import pytest

import corkserve
from corkserve.configuration.resolve import resolve
from corkserve.exceptions import ConfigurationError
from corkserve.runners.hardware import usable_cpus
from corkserve.runners.placement import Placement

V2 = {"proc/self/cgroup": "0::/pod/app\n"}
V1 = {"proc/self/cgroup": "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n"}


def place(placement, **settings):
    application = corkserve.service(**settings)(type("Model", (), {})).__corkserve__.application()
    resolved = resolve(application.declared(), {}).settings
    return placement.place(application.entry, resolved.runners["Model"])


def machine(cpus=4, gpus=0, **environ):
    return Placement(cpus, lambda: gpus, environ)


def devices(environments):
    return [env.get("CUDA_VISIBLE_DEVICES") for env in environments]


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({}, 256),
        (V2 | {"sys/fs/cgroup/cpu.max": "max 100000\n"}, 256),
        (V2 | {"sys/fs/cgroup/cpu.max": "400000 100000\n"}, 4),
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "50000 100000\n"}, 0.5),
        (V2 | {"sys/fs/cgroup/pod/cpu.max": "2 1", "sys/fs/cgroup/pod/app/cpu.max": "8 1"}, 2),
        *(
            (
                V1
                | {
                    f"sys/fs/cgroup/{mount}/cpu.cfs_quota_us": quota,
                    f"sys/fs/cgroup/{mount}/cpu.cfs_period_us": "100000\n",
                },
                cpus,
            )
            for mount in ("cpu", "cpu,cpuacct")
            for quota, cpus in (("400000\n", 4), ("-1\n", 256))
        ),
    ],
)
def test_the_cgroups_quota_beats_the_hosts_256_cpus(files, cpus, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(256), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cpus(tmp_path) == cpus


@pytest.mark.parametrize(
    ("cpus", "settings", "threads"),
    [
        (4, {"workers": 2}, ["2", "2"]),
        (4, {"workers": "cpu_count"}, ["1"] * 4),
        (4, {"resources": {"cpu": 2}}, ["2"]),
        (4, {"resources": {"cpu": 64}}, ["4"]),
        (0.5, {"workers": 2}, ["1", "1"]),
    ],
)
def test_workers_share_the_usable_cpus(cpus, settings, threads):
    environments = place(machine(cpus), **settings)
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        assert [env[name] for env in environments] == threads


def test_an_explicit_thread_count_wins():
    (env,) = place(machine(OMP_NUM_THREADS="7", MKL_NUM_THREADS="3"))
    assert not env.keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}
    assert env["OPENBLAS_NUM_THREADS"] == "7"


def test_services_take_the_next_free_gpus_and_shares_fill_one():
    placement = machine(gpus=4)
    assert devices(place(placement, workers=2, resources={"gpu": 2})) == ["0,1", "0,1"]
    shares = [devices(place(placement, resources={"gpu": 0.5})) for _ in range(3)]
    assert shares == [["2"], ["2"], ["3"]]
    assert devices(place(placement)) == [None]
    assert placement.warnings == []


def test_gpus_that_were_named_are_not_handed_out_again():
    placement = machine(gpus=2)
    assert devices(place(placement, resources={"gpu": [0]})) == ["0"]
    assert devices(place(placement, resources={"gpu": 1})) == ["1"]


def test_too_few_gpus_is_a_warning():
    placement = machine(gpus=1)
    assert devices(place(placement, resources={"gpu": 2})) == ["0"]
    assert "asks for 2 GPUs" in placement.warnings[0]


@pytest.mark.parametrize("name", ["CUDA_VISIBLE_DEVICES", "BENTOML_DISABLE_GPU_ALLOCATION"])
def test_gpus_are_left_alone_when_the_user_has_taken_charge(name):
    assert devices(place(machine(gpus=2, **{name: "1"}), resources={"gpu": 1})) == [None]


def test_more_than_one_gpu_must_be_a_whole_number():
    with pytest.raises(ConfigurationError, match="gpu"):
        place(machine(gpus=4), resources={"gpu": 1.5})
