"""What the operator's checks share: processes that end with them, and hosts in namespaces."""

import argparse
import fcntl
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[2]
# Generous, since a check that passes never waits for it.
PATIENCE_S = 180
DIES_WITH_US = ("setpriv", "--pdeathsig", "KILL")
Word = str | Path


class CheckError(Exception):
    """Something does not hold."""


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise CheckError(otherwise)


def run(*command: Word, stdin: str = "") -> str:
    """Returns the standard output. A daemon that it leaves behind may keep that open."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        code = subprocess.run(
            command, input=stdin, stdout=out, stderr=errors, text=True, timeout=PATIENCE_S
        ).returncode
        out.seek(0)
        errors.seek(0)
        said = out.read()
        expect(code == 0, f"{shlex.join(map(str, command))}: {code}\n{said}{errors.read()}")
        return said


def refusal(*command: Word) -> str:
    """Returns what a command that must fail has said."""
    done = subprocess.run(
        command,
        input="",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=PATIENCE_S,
    )
    expect(done.returncode != 0, f"{shlex.join(map(str, command))} succeeds:\n{done.stdout}")
    return done.stdout


def eventually(check: Callable[[], object]) -> None:
    """Repeats `check` until it raises nothing."""
    deadline = time.monotonic() + PATIENCE_S
    while True:
        try:
            check()
            return
        except (CheckError, OSError):
            if time.monotonic() > deadline:
                raise
        time.sleep(0.3)


def get(url: str) -> str:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=20) as it:
        return str(it.read().decode())


def free_port() -> int:
    """One below those that the kernel and `cairn dev` hand out, so that it stays free."""
    for port in range(2000 + os.getpid() % 8000, 11000):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise CheckError("no port is free")


def skip(what: str, why: str) -> NoReturn:
    print(f"*** SKIPPED, because {why}: {what} ***")
    sys.exit(0)


def need(what: str, *programs: str) -> None:
    if missing := [program for program in programs if not shutil.which(program)]:
        skip(what, f"{', '.join(missing)} cannot be found (see scripts/setup)")


class Rig(ExitStack):
    """A scratch directory, and whatever must be undone."""

    def __init__(self, cairn: Path, previous: Path | None) -> None:
        super().__init__()
        self.cairn, self.previous = cairn, previous
        # Not in TMPDIR, which may be among the directories that hosts have their own of.
        self.dir = Path(
            self.enter_context(tempfile.TemporaryDirectory(prefix="cairn-", dir="/tmp"))
        )
        self.dir.chmod(0o755)
        self.switch: Host | None = None

    def start(self, name: str, *command: Word) -> "subprocess.Popen[bytes]":
        with (self.dir / f"{name}.log").open("a") as log:
            process = subprocess.Popen(
                [*DIES_WITH_US, *command], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def log(self, name: str) -> str:
        return (self.dir / f"{name}.log").read_text(errors="replace")

    def await_line(self, name: str, start: str) -> None:
        eventually(lambda: expect(f"\n{start}" in f"\n{self.log(name)}", f"{name} is not {start}"))

    def need_root(self, what: str) -> None:
        if os.geteuid() != 0:
            skip(what, "it needs root")
        if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
            skip(what, "this root may not make namespaces")

    def server(self, name: str, address: str) -> "Host":
        """A host on a network that only this rig's hosts are on, with system directories, a /dev
        and a boot identifier of its own. Nothing that is done there reaches this machine's."""
        if not self.switch:
            self.switch = Host(self, "switch")
            self.switch.sh("ip link add lan type bridge; ip link set lan up")
        host, port = Host(self, name), f"port{address.rpartition('.')[2]}"
        ends = f"lan netns {host.pid} type veth peer name {port} netns {self.switch.pid}"
        run("ip", "link", "add", *ends.split())
        self.switch.sh(f"ip link set {port} master lan up")
        (own := self.dir / f"{name}.root").mkdir()
        host.sh(f"""
            ip address add {address}/24 dev lan; ip link set lan up
            mount -t tmpfs -o mode=755 tmpfs {own}; cd {own}
            for it in etc usr var; do
                mkdir $it $it.work
                mount -t overlay -o lowerdir=/$it,upperdir={own}/$it,workdir={own}/$it.work x /$it
            done
            [ -L /lib ] || {{ echo '/lib is not in /usr' >&2; exit 1; }}
            mkdir -m 755 dev; mkdir -m 1777 dev/shm
            cp -a /dev/{{null,zero,random,urandom,fd,stdin,stdout,stderr}} dev
            mount --no-mtab --bind dev /dev; mount --no-mtab -t tmpfs -o mode=755 tmpfs /run
            mkdir /run/home
            cat /proc/sys/kernel/random/uuid >boot_id
            mount --no-mtab --bind boot_id /proc/sys/kernel/random/boot_id
        """)
        return host

    def add_disk(self, host: "Host", path: str) -> None:
        """A blank block device of the group `disk`."""
        with tempfile.NamedTemporaryFile(dir=self.dir) as backing:
            backing.truncate(1 << 30)
            device = run("losetup", "--find", "--show", backing.name).strip()
        # Detached while it is open, it goes with its last user, however this process ends.
        held = self.enter_context(Path(device).open("rb"))  # noqa: SIM115
        loop_clear_fd = 0x4C01
        with Path(device).open("rb") as second:
            fcntl.ioctl(second, loop_clear_fd)
        number = os.fstat(held.fileno()).st_rdev
        host.sh(f"mknod -m 660 {path} b {os.major(number)} {os.minor(number)}; chgrp disk {path}")


class Host:
    """A network, mounts, a name and processes of its own. They all end with the rig."""

    def __init__(self, rig: Rig, name: str) -> None:
        own = ("--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc")
        init = f"hostname {name}; ip link set lo up; echo up; while :; do sleep 3600; done"
        process = rig.start(f"{name}.init", "unshare", *own, "bash", "-c", init)
        self.pid, self.end = process.pid, process.kill
        rig.await_line(f"{name}.init", "up")
        self.enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts"]
        self.enter += [f"--pid=/proc/{self.pid}/ns/pid_for_children"]
        self.enter += ["env", "-i", "HOME=/run/home", f"PATH={os.environ['PATH']}"]

    def sh(self, script: str) -> str:
        return run(*self.enter, "bash", "-euo", "pipefail", "-c", script)


def main(description: str | None, check: Callable[[Rig], None], upgrades: bool = False) -> None:
    flags = argparse.ArgumentParser(description=description)
    target = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
    flags.add_argument("--cairn", type=Path, default=target / "debug/cairn", help="the binary")
    flags.set_defaults(previous=None)
    if upgrades:
        about = "start with this binary, from scripts/build-previous, and upgrade from it"
        flags.add_argument("--previous", type=Path, metavar="BINARY", help=about)
    tools = [target / "prometheus/usr/bin", target / "kubernetes/bin", "/usr/sbin", "/sbin"]
    os.environ["PATH"] = ":".join(map(str, [os.environ["PATH"], *tools]))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    given = flags.parse_args()
    with Rig(given.cairn.resolve(), given.previous and given.previous.resolve()) as rig:
        try:
            check(rig)
        except Exception:
            for log in sorted([*rig.dir.glob("*.log"), *rig.dir.glob("dev/*.log")]):
                tail = log.read_text(errors="replace").splitlines()[-12:]
                print(f"--- {log.name}", *tail, sep="\n", file=sys.stderr)
            raise
    print("ok")
