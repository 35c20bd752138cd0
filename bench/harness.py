"""What the benchmarks share: a cluster of real processes, fio, and a table of figures."""

import argparse
import json
import os
import select
import shlex
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import textwrap
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
BLOCK_BYTES = 4 * KIB
TICKS_PER_S = os.sysconf("SC_CLK_TCK")
RANDOM_WRITES = ("--rw=randwrite", "--bs=4k", "--norandommap")
RANDOM_READS = ("--rw=randread", "--bs=4k", "--norandommap")


class BenchError(Exception):
    """A measurement could not be taken."""


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BenchError(f"{shlex.join(map(str, command))}\n{done.stdout}{done.stderr}")
    return done.stdout


def wait_until(what: str, holds: Callable[[], bool], limit_s: float = 120) -> float:
    """Returns how many seconds it took."""
    start = time.monotonic()
    while not holds():
        if time.monotonic() - start > limit_s:
            raise BenchError(f"waited {limit_s:.0f} s for {what}")
        time.sleep(0.25)
    return time.monotonic() - start


def peak_rss_mib(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / KIB


def cpu_percents(pids: Mapping[str, int], seconds: float) -> dict[str, float]:
    """How much of one core each of these processes uses over the next `seconds`."""

    def ticks(pid: int) -> int:
        stat = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return int(stat[11]) + int(stat[12])

    before = {name: ticks(pid) for name, pid in pids.items()}
    time.sleep(seconds)
    return {name: (ticks(pids[name]) - before[name]) / TICKS_PER_S / seconds * 100 for name in pids}


def cpu_percent(pids: Sequence[int], seconds: float) -> float:
    """The same for all of them together."""
    return sum(cpu_percents({str(pid): pid for pid in pids}, seconds).values())


class Fio:
    """One fio job. It starts at once, and ends with the `with` block at the latest."""

    def __init__(self, target: Sequence[str], *options: str) -> None:
        self.command = ["fio", "--thread", "--direct=1", "--randrepeat=0", "--group_reporting"]
        self.command += ["--lat_percentiles=1", "--verify_state_save=0", "--output-format=json"]
        self.command += ["--name=job", *target, *options]
        self.output = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed in __exit__)
        self.process = subprocess.Popen(self.command, stdout=self.output, stderr=self.output)
        self.reports: list[Any] = []

    def __enter__(self) -> "Fio":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        self.output.close()

    def finish(self, limit_s: float = 7 * 24 * 3600, interrupt: bool = False) -> Any:
        """Waits for the end, or brings it about, and returns the job's totals."""
        if interrupt:
            self.process.send_signal(signal.SIGINT)
        try:
            code = self.process.wait(limit_s)
        except subprocess.TimeoutExpired:
            raise BenchError(f"fio still waits for I/O after {limit_s:.0f} s") from None
        self.output.seek(0)
        text = self.output.read()
        end = 0
        while (start := text.find("{\n", end)) >= 0:
            report, end = json.JSONDecoder().raw_decode(text, start)
            self.reports.append(report)
        interrupted = interrupt and code == 128
        if (code and not interrupted) or not self.reports or self.reports[-1]["jobs"][0]["error"]:
            complaints = [line for line in text.splitlines() if not line.startswith(tuple(" {}"))]
            complaints = [line for line in complaints if ": (g=" not in line][:20]
            command = textwrap.shorten(shlex.join(self.command), 500)
            raise BenchError("\n".join([command, f"exit status {code}", *complaints]))
        return self.reports[-1]["jobs"][0]

    def progress(self, side: str) -> list[tuple[float, int]]:
        """Unix times and the I/Os done by then, of a finished job with --status-interval."""
        return [(r["timestamp_ms"] / 1e3, r["jobs"][0][side]["total_ios"]) for r in self.reports]


def fio(target: Sequence[str], *options: str) -> Any:
    with Fio(target, *options) as job:
        return job.finish()


def timed(seconds: float) -> tuple[str, str]:
    return "--time_based", f"--runtime={round(seconds * 1000)}ms"


def fill(target: Sequence[str], *options: str) -> None:
    fio(target, "--rw=write", "--bs=1M", "--iodepth=4", "--end_fsync=1", *options)


def longest_ms(job: Any) -> float:
    return float(max(job[side]["lat_ns"]["max"] for side in ("read", "write")) / 1e6)


class Nbd:
    """One request at a time, for where starting fio would drown what is measured."""

    def __init__(self, path: str, export: str) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(120)
        self.socket.connect(path)
        self.replies = self.socket.makefile("rb")
        self._receive(18)
        fixed_newstyle_without_zeroes, export_name = 3, 1
        option = struct.pack(
            ">I8sII", fixed_newstyle_without_zeroes, b"IHAVEOPT", export_name, len(export)
        )
        self.socket.sendall(option + export.encode())
        self._receive(10)

    def __enter__(self) -> "Nbd":
        return self

    def __exit__(self, *_: object) -> None:
        self.replies.close()
        self.socket.close()

    def read(self, offset: int, length: int) -> bytes:
        self._request(0, offset, length, b"")
        return self._receive(length)

    def write(self, offset: int, data: bytes) -> None:
        self._request(1, offset, len(data), data)

    def _request(self, command: int, offset: int, length: int, data: bytes) -> None:
        head = struct.pack(">IHHQQI", 0x25609513, 0, command, 0, offset, length)
        self.socket.sendall(head + data)
        if error := struct.unpack(">IIQ", self._receive(16))[1]:
            raise BenchError(f"an NBD request at {offset} failed: {os.strerror(error)}")

    def _receive(self, length: int) -> bytes:
        data = self.replies.read(length)
        if len(data) < length:
            raise BenchError("the gateway closed the connection")
        return data


@dataclass
class Daemon:
    name: str
    roles: list[str]
    pid: int
    argv: list[str]
    metrics: str


class Cairn:
    """A running `cairn dev`; see `cluster`."""

    def __init__(self, binary: Path, directory: Path, cleanup: ExitStack) -> None:
        self.binary, self.directory, self.cleanup = binary, directory, cleanup
        described = json.loads((directory / "cluster.json").read_text())
        self.socket: str = described["nbd_socket"]
        self.daemons = {
            p["name"]: Daemon(p["name"], p["roles"], p["pid"], p["argv"], p["metrics"])
            for p in described["processes"]
        }

    def run(self, *words: str) -> str:
        return run(self.binary, "--config", self.directory / "cairn.toml", *words)

    def ask(self, *words: str) -> Any:
        return json.loads(self.run(*words, "--json"))

    def create(self, volume: str, size_bytes: int, *flags: str) -> list[str]:
        self.run("volume", "create", volume, "--size", str(size_bytes), *flags)
        return self.target(volume)

    def target(self, volume: str) -> list[str]:
        """The options that aim fio at a volume."""
        return ["--ioengine=nbd", f"--uri=nbd+unix:///{volume}?socket={self.socket}"]

    def native(self, engine: Path, volume: str) -> list[str]:
        """The same through libcairn, with the engine that `fio_engine` gave."""
        config = self.directory / "cairn.toml"
        return [f"--ioengine=external:{engine}", f"--cairn_config={config}", f"--volume={volume}"]

    def having(self, role: str) -> list[Daemon]:
        return [daemon for daemon in self.daemons.values() if role in daemon.roles]

    def owner(self, volume: str) -> Daemon:
        """The BlockServer of the volume's first segment."""
        return self.daemons[self.ask("volume", "info", volume)["segments"][0]["blockserver"]]

    def restart(self, daemon: Daemon) -> None:
        with (self.directory / f"{daemon.name}.log").open("a") as log:
            process = subprocess.Popen(daemon.argv, stdout=log, stderr=log)
        daemon.pid = process.pid
        self.cleanup.callback(process.wait)
        self.cleanup.callback(process.kill)

    def reconfigure(self, daemon: Daemon, edit: Callable[[str], str]) -> None:
        """Restarts a daemon with its configuration edited, and waits until it is back."""
        path = Path(daemon.argv[-1])
        path.write_text(edit(path.read_text()))
        os.kill(daemon.pid, signal.SIGKILL)
        command_line = Path(f"/proc/{daemon.pid}/cmdline")

        def has_ended() -> bool:
            with suppress(OSError):
                return not command_line.read_bytes()
            return True

        wait_until(f"{daemon.name} to end", has_ended)
        time.sleep(0.25)
        self.restart(daemon)
        time.sleep(1)
        self.await_health()

    def await_health(self) -> None:
        def is_ok() -> bool:
            with suppress(BenchError):
                return bool(self.ask("status")["health"] == "ok")
            return False

        wait_until("the cluster to be healthy", is_ok)

    def written_bytes(self, daemon: Daemon) -> float:
        """What a ChunkServer has appended to its disks, trailers and padding included."""
        return self.metric(daemon, "cairn_chunkserver_appended_bytes_total")

    def metric(self, daemon: Daemon, metric: str) -> float:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            daemon.metrics, timeout=10
        ) as reply:
            lines = [line for line in reply.read().decode().splitlines() if line.startswith(metric)]
        if not lines:
            raise BenchError(f"{daemon.name} has no metric {metric}")
        return sum(float(line.split()[-1]) for line in lines)

    def pids(self) -> list[int]:
        return [daemon.pid for daemon in self.daemons.values()]


def own_gateway(cairn: Cairn) -> None:
    """Serves NBD from a process that has no other role."""
    config = cairn.directory / "outside.toml"
    admin = (cairn.directory / "cairn.toml").read_text()
    cairn.run("credential", "issue", "outside", "--volume", "*")
    keys = "name = 'outside'\nmetrics = 0\n[gateway]\nsocket = 'outside.sock'\n"
    config.write_text(admin.replace("credentials/admin", "credentials/outside") + keys)
    cairn.restart(
        Daemon("outside", [], 0, [str(cairn.binary), "node", "--config", str(config)], "")
    )
    cairn.socket = str(cairn.directory / "outside.sock")
    wait_until("the gateway", Path(cairn.socket).exists)


@contextmanager
def frozen(daemon: Daemon) -> Iterator[None]:
    os.kill(daemon.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(daemon.pid, signal.SIGCONT)


def scratch(args: argparse.Namespace) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="cairn-bench-", dir=args.dir)


@contextmanager
def cluster(args: argparse.Namespace, *flags: str) -> Iterator[Cairn]:
    """Starts `cairn dev` with these flags in a new directory, and leaves nothing behind."""
    with ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(scratch(args)), "c")
        log = cleanup.enter_context((directory.parent / "dev.log").open("w"))
        command = [args.cairn, "dev", "--dir", directory, *flags]
        dev = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        cleanup.enter_context(dev)
        cleanup.callback(dev.terminate)
        try:
            assert dev.stdout
            spoke = select.select([dev.stdout], [], [], 600)[0]
            if not spoke or not any(line.startswith("ready") for line in dev.stdout):
                raise BenchError("cairn dev did not become ready")
            yield Cairn(args.cairn, directory, cleanup)
        except BenchError:
            for path in sorted(directory.parent.rglob("*.log")):
                say("\n".join([f"--- {path.name}", *path.read_text().splitlines()[-10:]]))
            raise


def converged(args: argparse.Namespace, disk_size: str) -> AbstractContextManager[Cairn]:
    """Three nodes with every role, and a preallocated disk each."""
    layout = "--converged", "--chunkservers=3", "--preallocate", f"--disk-size={disk_size}"
    return cluster(args, *layout)


def positive(text: str) -> float:
    if (value := float(text)) <= 0:
        raise argparse.ArgumentTypeError("must be above 0")
    return value


def count(text: str) -> int:
    positive(text)
    return int(text)


def parser(description: str | None) -> argparse.ArgumentParser:
    """The flags that every benchmark takes."""

    class Help(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
        pass

    flags = argparse.ArgumentParser(description=description, formatter_class=Help)
    flags.add_argument("--dir", default="/var/tmp", help="a directory on the disk to measure")
    flags.add_argument("--cairn", type=Path, help="measure this binary, and build none")
    flags.add_argument("--json", action="store_true", help="print the figures as JSON")
    return flags


def prepare(args: argparse.Namespace, *tool_groups: str) -> None:
    """Installs what is missing and, unless one was given, builds the binary to measure."""
    # Ending by an exception stops the daemons and removes their disks.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    cargo_home = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo"))
    os.environ["PATH"] = f"{cargo_home / 'bin'}:{os.environ['PATH']}"
    steps = [[str(ROOT / "scripts/setup"), "bench", *tool_groups]]
    if not args.cairn:
        steps.append(["cargo", "build", "--release", "--locked"])
        args.cairn = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/cairn"
    for step in steps:
        if code := subprocess.call(step, cwd=ROOT):
            sys.exit(code)
    args.cairn = args.cairn.resolve()


def fio_engine(args: argparse.Namespace) -> Path:
    """Builds Cairn's engine for fio, on the library beside the binary that is measured."""
    library = args.cairn.parent / "libcairn.so"
    if not library.exists():
        raise BenchError(f"there is no {library}; `cargo build --release` makes it")
    return Path(run(ROOT / "scripts/fio-engine", "--library", library).strip())


@dataclass
class Figure:
    """A measurement, and the bound that Cairn aims to keep it within."""

    name: str
    value: float
    at_most: float | None = None
    at_least: float | None = None

    def missed(self) -> bool:
        return (self.at_most is not None and self.value > self.at_most) or (
            self.at_least is not None and self.value < self.at_least
        )

    def __str__(self) -> str:
        bounds = (("at most", self.at_most), ("at least", self.at_least))
        goal = "".join(f"  {word} {bound:g}" for word, bound in bounds if bound is not None)
        digits = 0 if self.value >= 100 or isinstance(self.value, int) else 2
        return f"{self.name:52}{self.value:10.{digits}f}{goal}{'  MISSED' * self.missed()}"


Scenario = Callable[[argparse.Namespace], Iterable[Figure]]


def run_scenarios(flags: argparse.ArgumentParser, scenarios: dict[str, Scenario]) -> None:
    """Runs those named on the command line. Exits non-zero if one fails or misses a bound."""
    flags.add_argument(
        "names", nargs="*", metavar="SCENARIO", default=list(scenarios), help="some of"
    )
    args = flags.parse_args()
    if unknown := [name for name in args.names if name not in scenarios]:
        flags.error(f"there is no scenario {unknown[0]!r}; choose from {', '.join(scenarios)}")
    prepare(args)
    table: dict[str, dict[str, float]] = {name: {} for name in args.names}
    good = True
    for name in args.names:
        try:
            for figure in scenarios[name](args):
                table[name][figure.name] = figure.value
                good &= not figure.missed()
                print(f"{name:24}{figure}", file=sys.stderr if args.json else None, flush=True)
        except (BenchError, OSError) as error:
            say(f"{name:24}FAILED: {error}")
            good = False
    if args.json:
        print(json.dumps(table))
    sys.exit(not good)
