"""The flags of model control, each on a server of its own."""

import shutil
import signal

import psutil
import pytest
from click.testing import CliRunner

from corkserve.adapters.triton.repository import read
from corkserve.adapters.triton.source import RepositorySource
from corkserve.cli import main
from corkserve.cli.triton_flags import ADVICE
from corkserve.exceptions import ConfigurationError
from tests.support.gate import Gate
from tests.support.manual import DOCS, names, section, tables
from tests.support.model_control import (
    CONFIG,
    EXPLICIT,
    TIMES,
    answer,
    change,
    index,
    states,
    write_ensemble,
    write_version,
)
from tests.support.serving import serve, wait_until
from tests.support.triton import write_model

full = pytest.mark.full


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--load-model", "m"], "needs --model-control-mode explicit"),
        ([*EXPLICIT, "--load-model=*", "--load-model=m"], "name no other"),
        ([*EXPLICIT, "--ray", "auto"], "do not work with --ray"),
        ([*EXPLICIT, "--reload"], "not both"),
        (["--repository-poll-secs", "0"], "repository-poll-secs"),
        (["--model-repository=a", "--model-repository=b"], "Give --model-repository once"),
        (["--no-such-flag"], "No such option"),
    ],
)
def test_flags_that_do_not_fit_are_refused(flags, said):
    result = CliRunner().invoke(main, ["serve", *flags])
    assert result.exit_code == 2
    assert said in result.output


def test_tritonservers_other_flags_get_the_advice_of_the_manual():
    ((_, *rows),) = tables(section(DOCS / "migrating-from-triton.md", "Flags"))
    assert {" ".join(names(flags)): advice for flags, advice in rows} == ADVICE
    for flags, advice in rows:
        for flag in names(flags):
            result = CliRunner().invoke(main, ["serve", f"{flag}=1"])
            assert result.exit_code == 2
            assert f"{flag} is a flag of tritonserver only. {advice}" in result.output


def test_every_config_that_cannot_be_read_is_named(tmp_path):
    for name in ("first", "second"):
        write_version(tmp_path / name, 1, config="nonsense")
    with pytest.raises(ConfigurationError, match=r"(?s)first/config.pbtxt.*second/config.pbtxt"):
        read(tmp_path)


def test_a_stamp_changes_with_the_models_own_files(tmp_path):
    source, folder = RepositorySource(tmp_path), write_version(tmp_path / "m", 1)
    (folder / "1/loop").symlink_to(folder)
    first = source.stamp("m")
    (folder / "1/__pycache__").mkdir()
    (folder / ".config.pbtxt.swp").touch()
    assert source.stamp("m") == first
    assert source.stamps() == {"m": first}
    (folder / "1/weights").touch()
    assert source.stamp("m") not in (first, None)
    assert source.stamp("m/1") is source.stamp(".") is None


@full
@pytest.mark.parametrize("config", [CONFIG, "nonsense"], ids=["workers", "config and worker"])
def test_the_start_names_every_model_that_cannot_load(tmp_path, config):
    write_version(tmp_path / "first", 1, "raise ValueError('one')", config)
    write_version(tmp_path / "second", 1, "raise ValueError('two')")
    write_version(tmp_path / "good", 1)
    with serve(".", tmp_path, wait=False) as server:
        assert server.wait_for_exit() == 1
    assert ("ValueError: one" if config == CONFIG else "first/config.pbtxt") in server.log
    assert "ValueError: two" in server.log
    assert "Serving on" not in server.log


@full
def test_the_rest_are_served_if_asked(tmp_path):
    write_version(tmp_path / "unreadable", 1, config="nonsense")
    write_version(tmp_path / "dying", 1, "import os; os._exit(3)")
    write_version(tmp_path / "good", 2)
    with serve(".", tmp_path, "--exit-on-error=false") as server:
        assert [answer(server, name) for name in ("good", "dying", "unreadable")] == [2, 404, 404]
        assert server.get("/v2/health/ready").status_code == 200
        assert "nonsense" in index(server, "unreadable")[0]["reason"]
        assert "exited with status 3" in index(server, "dying")[0]["reason"]
        probe = server.get("/v2/models/unreadable/ready").text  # It would need no token.
        assert "UNAVAILABLE" in probe and "nonsense" not in probe
        assert change(server, "load", "dying").status_code == 501


@full
def test_each_reason_names_the_model_at_fault_whose_error_is_logged_once(tmp_path):
    write_version(tmp_path / "good", 2)
    write_version(tmp_path / "post", 1, "import nosuch")
    write_version(tmp_path / "unreadable", 1, config="nonsense")
    write_ensemble(tmp_path / "early", "good", "post")
    write_ensemble(tmp_path / "whole", "early", "good")
    write_ensemble(tmp_path / "unread", "unreadable")
    with serve(".", tmp_path, "--exit-on-error=false") as server:
        cause = "ModuleNotFoundError: No module named 'nosuch'"
        assert index(server, "post")[0]["reason"] == cause
        for name in ("early", "whole"):
            reason = index(server, name)[0]["reason"]
            assert reason == f"It needs post, which cannot be loaded: {cause}"
        assert index(server, "unread")[0]["reason"].startswith("It needs unreadable, which cannot")
        assert answer(server, "good") == 2
        assert server.log.count("Traceback") == server.log.count("The model post cannot") == 1


@full
def test_only_the_named_models_start_and_the_admin_token_changes_them(tmp_path):
    def batch_size():
        return server.get("/status.json").json()["methods"][0]["batching"]["max_batch_size"]

    write_version(tmp_path / "named", 2)
    write_version(tmp_path / "other", 1, config="nonsense")
    env = {"CORKSERVE_CONFIG_OPTIONS": "api_server.admin_token=the-admins-own-token"}
    with serve(".", tmp_path, *EXPLICIT, "--load-model=named", env=env) as server:
        assert (answer(server, "named"), index(server, "other")) == (2, [{}])
        assert change(server, "unload", "named").status_code == 401
        admin = {"authorization": "Bearer the-admins-own-token"}
        change_batching = {"batching": {"max_batch_size": 4}}
        assert server.post("/corkserve/batching", change_batching, headers=admin).status_code == 200
        assert batch_size() == 4
        write_version(tmp_path / "named", 3, config=CONFIG.replace("size: 8", "size: 2"))
        assert change(server, "load", "named", admin).status_code == 200
        assert batch_size() == 2
        assert change(server, "unload", "named", admin).status_code == 200
        assert answer(server, "named") == 404


@full
def test_polling_follows_the_repository(tmp_path):
    write_version(tmp_path / "m", 1)
    write_version(tmp_path / "leaving", 1)
    flags = "--model-control-mode=poll", "--repository-poll-secs=0.1"
    with serve(".", tmp_path, *flags) as server:
        assert change(server, "unload", "m").status_code == 501
        write_version(tmp_path / "m", 2, "1 / 0")
        write_version(tmp_path / "coming", 4)
        shutil.rmtree(tmp_path / "leaving")
        server.wait_for_log("The model m cannot be loaded. What was loaded keeps serving")
        wait_until(lambda: answer(server, "coming") == 4 and answer(server, "leaving") == 404)
        assert (answer(server, "m"), states(server, "leaving")) == (1, [])
        write_version(tmp_path / "m", 3)
        wait_until(lambda: answer(server, "m") == 3)
        assert server.log.count("cannot be loaded") == server.log.count("Loaded coming,") == 1


@full
def test_a_rolling_restart_during_a_load_leaves_no_extra_worker(tmp_path):
    write_version(tmp_path / "m", 1, 'hold("initialize")')
    with Gate() as gate, serve(".", tmp_path, *EXPLICIT, env=gate.env) as server:
        loading = server.post_later("/v2/repository/models/m/load")
        first = gate.next()
        server.send_signal(signal.SIGHUP)
        server.wait_for_log("Replacing the workers")
        first.release()
        gate.next().release()
        server.wait_for_log("All workers have been replaced")
        assert (loading.result().status_code, answer(server, "m")) == (200, 1)
        assert not psutil.pid_exists(first.pid)


@full
def test_a_model_that_unloads_another_as_it_ends_holds_up_no_shutdown(tmp_path):
    source = TIMES.format(factor=1, initialize='pb.load_model("inner")')
    source += """
        def finalize(self):
            pb.unload_model("inner")
            print("finalize has ended")
    """
    write_model(tmp_path / "outer", CONFIG, {"1/model.py": source})
    write_version(tmp_path / "inner", 1)
    with serve(".", tmp_path, *EXPLICIT, "--load-model=outer") as server:
        assert server.stop() == 0
    assert "finalize has ended" in server.log and "outlasted" not in server.log
