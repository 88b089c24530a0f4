import functools
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support.driver import Driver, build_driver
from support.processes import Sandbox, compile_native, wait_for

from gpuwatch.system.procfs import in_host_pid_namespace

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


# An ignored signal stays ignored in every child, as SIGHUP does under nohup. A handler doesn't.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@functools.cache
def gpu_count():
    if not Path("/dev/nvidiactl").exists() and not Path("/dev/kfd").exists():
        return 0
    return int(
        subprocess.check_output(
            [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
        )
    )


def pytest_runtest_setup(item):
    if (mark := item.get_closest_marker("gpu")) and gpu_count() < (
        needed := mark.kwargs.get("count", 1)
    ):
        pytest.skip(f"needs {needed} GPU(s)")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for name in {"host_pids", "box"}.intersection(item.fixturenames):
            item.add_marker(name)


@pytest.fixture
def box():
    # Not tmp_path, which can be too long for a socket's name.
    with tempfile.TemporaryDirectory(prefix="gw") as directory:
        sandbox = Sandbox(directory)
        yield sandbox
        sandbox.close()
        log = sandbox.directory / "daemon.log"
        assert not log.exists() or "Traceback" not in log.read_text()


@pytest.fixture
def sees_other_jobs():
    """For tests in which gpuwatch reads a job that it did not start."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as sibling:
        probe = [sys.executable, "-c", f"open('/proc/{sibling.pid}/mem')"]
        if subprocess.run(probe, capture_output=True).returncode:
            pytest.skip("Yama forbids reading other processes: sysctl kernel.yama.ptrace_scope=0")


@pytest.fixture
def host_pids():
    """The driver and the kernel log name processes as the host does."""
    if not in_host_pid_namespace():
        pytest.skip("needs the host's pid namespace")


@pytest.fixture(scope="session")
def cxx(tmp_path_factory):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    directory = tmp_path_factory.mktemp("native")
    return functools.cache(
        lambda source, name, *flags: compile_native("c++", source, directory / name, *flags)
    )


@pytest.fixture(scope="session")
def faults(cxx):
    return cxx("faults.cc", "libfaults.so", "-shared")


@pytest.fixture(scope="session")
def driver_library(tmp_path_factory):
    return build_driver(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def driver(box, driver_library):
    """Two idle stand-in GPUs, for every process that the sandbox starts."""
    return Driver(box, driver_library)


@pytest.fixture
def small_cgroup(box, host_pids):
    """A process that enters it is killed by the kernel once it takes 100 MB more."""
    with open("/proc/self/cgroup") as file:
        own = next((line.strip().split(":")[2] for line in file if ":memory:" in line), "")
    cgroup = Path(f"/sys/fs/cgroup/memory{own}/gpuwatch-test-{box.tag}")
    try:
        cgroup.mkdir()
    except OSError:
        pytest.skip("may not make a cgroup v1 memory group")
    (cgroup / "memory.limit_in_bytes").write_text("100M")
    yield cgroup
    box.close()
    wait_for(lambda: not (cgroup / "cgroup.procs").read_text())
    cgroup.rmdir()
