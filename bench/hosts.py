"""A cluster whose daemons each have a network namespace, so that two of them can be cut apart."""

import argparse
import json
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import harness
from harness import GIB, BenchError, Daemon, run

DISK_BYTES = 8 * GIB
DROP = "drop"
REJECT = "tcp flags & rst == 0 reject with tcp reset"

# By node: its roles.
Layout = Mapping[str, Sequence[str]]


def address(layout: Layout, node: str) -> str:
    return f"10.77.0.{10 + list(layout).index(node)}"


def namespace(node: str) -> str:
    return f"cairn-bench-{os.getpid()}-{node}"


def inside(node: str) -> list[str]:
    return ["ip", "netns", "exec", namespace(node)]


class Hosts(harness.Cairn):
    """Commands run on a host of their own, `console`, which no partition touches."""

    layout: Layout

    def run(self, *words: str) -> str:
        config = self.directory / "cairn.toml"
        return run(*inside("console"), self.binary, "--config", config, *words)

    def cut(self, a: Daemon, b: Daemon, verdict: str) -> None:
        """Has each of the two DROP or REJECT what comes from the other."""
        for here, there in (a, b), (b, a):
            rule = f"ip saddr {address(self.layout, there.name)} {verdict}"
            chain = f"chain input {{ type filter hook input priority 0; {rule}; }}"
            run(*inside(here.name), "nft", f"table inet cut {{ {chain}; }}")


def connect(layout: Layout, cleanup: ExitStack) -> None:
    """Joins the namespaces to a switch on the console, and to nothing outside."""

    def ip(node: str, line: str) -> None:
        run("ip", "-n", namespace(node), *line.split())

    for port, node in enumerate(["console", *layout]):
        run("ip", "netns", "add", namespace(node))
        cleanup.callback(run, "ip", "netns", "delete", namespace(node))
        if node == "console":
            ip(node, "link add lan type bridge")
            ip(node, "address add 10.77.0.1/24 dev lan")
        else:
            ip("console", f"link add port{port} type veth peer name lan netns {namespace(node)}")
            ip("console", f"link set port{port} master lan up")
            ip(node, f"address add {address(layout, node)}/24 dev lan")
        ip(node, "link set lan up")
        ip(node, "link set lo up")


def configuration(layout: Layout, node: str, masters: Sequence[str]) -> str:
    roles, ip = layout[node], address(layout, node)
    lines = [f"name = '{node}'", f"masters = {json.dumps(masters)}"]
    lines += [f"credential = 'credentials/{node}'", "threads = 1"]
    if {"blockserver", "chunkserver"} & set(roles):
        lines += [f"listen = '{ip}:7701'", f"failure_domain = '{node}'"]
    sections = {
        "master": f"listen = '{ip}:7700'\ndirectory = '{node}'",
        "blockserver": "",
        "chunkserver": f"disks = ['{node}.img']",
        "gateway": "socket = 'nbd.sock'",
    }
    return "\n".join([*lines, *(f"[{role}]\n{sections[role]}" for role in roles), ""])


@contextmanager
def cluster(args: argparse.Namespace, layout: Layout) -> Iterator[Hosts]:
    """Starts these nodes, of which one is a gateway, and leaves nothing behind. It needs root."""
    with ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(harness.scratch(args)))
        connect(layout, cleanup)
        masters = [f"{address(layout, node)}:7700" for node in layout if "master" in layout[node]]

        def command(*words: str) -> None:
            env = os.environ | {"CAIRN_CONFIG": str(directory / "cairn.toml")}
            line = [args.cairn, *words]
            done = subprocess.run(line, cwd=directory, env=env, capture_output=True, check=False)
            if done.returncode:
                raise BenchError(done.stderr.decode())

        command("init", "--masters", ",".join(masters))
        processes = []
        for node, roles in layout.items():
            command("credential", "issue", node, "--role", "node")
            config = directory / f"{node}.toml"
            config.write_text(configuration(layout, node, masters))
            if "chunkserver" in roles:
                with (directory / f"{node}.img").open("wb") as disk:
                    disk.truncate(DISK_BYTES)
            argv = [*inside(node), str(args.cairn), "node", "--config", str(config)]
            processes.append({"name": node, "roles": roles, "pid": 0, "argv": argv, "metrics": ""})
        described = {"nbd_socket": str(directory / "nbd.sock"), "processes": processes}
        (directory / "cluster.json").write_text(json.dumps(described))
        hosts = Hosts(args.cairn, directory, cleanup)
        hosts.layout = layout
        for daemon in hosts.daemons.values():
            hosts.restart(daemon)

        def are_up() -> bool:
            with suppress(BenchError):
                nodes = hosts.ask("status")["nodes"]
                up = {node["name"]: set(node["roles"]) for node in nodes if node["up"]}
                return up == {node: set(roles) for node, roles in layout.items()}
            return False

        try:
            harness.wait_until("every node to be up", are_up)
            yield hosts
        except BenchError:
            for path in sorted(directory.glob("*.log")):
                harness.say("\n".join([f"--- {path.name}", *path.read_text().splitlines()[-10:]]))
            raise
