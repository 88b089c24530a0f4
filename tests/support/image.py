"""Builds the Containerfile's image with no registry: python image.py FOLDER.

Its base is this machine's own Python, with a shell and the libraries that they need.
"""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
IMAGE = "localhost/gpuwatch:test"
_TOOLS = ("sh", "rm", "grep", "sleep", "cat", "env", "lscpu")  # the last for vLLM
# Jobs in the tests' pods use a torch that is mounted from outside, and it needs these.
_FOR_TORCH = ("libstdc++.so.6", "libgcc_s.so.1", "libdl.so.2", "librt.so.1", "libpthread.so.0")


def fill(root):
    def copy(path):
        (root / str(path).lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / str(path).lstrip("/"))

    python, stdlib = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    unwanted = shutil.ignore_patterns("site-packages", "test", "config-*", "EXTERNALLY-MANAGED")
    shutil.copytree(stdlib, root / stdlib.relative_to("/"), ignore=unwanted)
    own = root / stdlib.relative_to("/") / "site-packages"
    shutil.copytree(Path(sysconfig.get_path("purelib"), "pip"), own / "pip")
    programs = [python, *(Path("/bin", tool) for tool in _TOOLS)]
    linked = subprocess.run(
        ["ldd", *programs, *stdlib.glob("lib-dynload/*.so")], capture_output=True
    )
    known = subprocess.check_output(["ldconfig", "-p"], text=True)
    more = (re.search(rf"\t{re.escape(name)} .*=> (\S+)", known)[1] for name in _FOR_TORCH)
    for path in {*programs, *re.findall(r"(/\S+) \(0x", linked.stdout.decode()), *more}:
        copy(path)
    for name in {"python", "python3"} - {python.name}:
        (root / python.parent.relative_to("/") / name).symlink_to(python.name)
    (root / "tmp").mkdir(mode=0o1777)
    (root / "etc").mkdir(exist_ok=True)
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    return f"{python.parent}:/bin"


def build(folder):
    def buildah(*arguments):
        storage = f"--root={folder}/storage", f"--runroot={folder}/run", "--storage-driver=vfs"
        return subprocess.check_output(["buildah", *storage, *arguments], text=True).strip()

    path, base = fill(folder / "root"), buildah("from", "scratch")
    buildah("copy", base, folder / "root", "/")
    buildah("config", f"--env=PATH={path}", base)
    buildah("commit", "--quiet", "--rm", base, "localhost/base")
    subprocess.run(["make", "-s", "wheels", f"WHEELS={folder}/wheels"], cwd=REPOSITORY, check=True)
    settings = "BASE=localhost/base", "PIP_NO_INDEX=1", "PIP_FIND_LINKS=/wheels"
    buildah(
        *("build", "--quiet", "--isolation=chroot", "--pull-never", f"--tag={IMAGE}"),
        *(f"--build-arg={each}" for each in settings),
        f"--volume={folder}/wheels:/wheels:ro",
        *(f"--file={REPOSITORY}/configs/kubernetes/Containerfile", REPOSITORY),
    )
    buildah("push", "--quiet", IMAGE, f"docker-archive:{folder}/image.tar:{IMAGE}")
    # The first process of each pod, which only holds its namespaces.
    pause = buildah("from", "--pull-never", "localhost/base")
    buildah("config", '--cmd=["/bin/sleep", "infinity"]', pause)
    buildah("commit", "--quiet", pause, f"docker-archive:{folder}/pause.tar:localhost/pause:test")


if __name__ == "__main__":
    build(Path(sys.argv[1]))
