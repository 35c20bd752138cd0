"""Stands in for the scheduler, the kubelets and the DNS of the namespace `default`. Each pod's own
command, files and user run on a host in namespaces, where io_uring is forbidden."""

import shlex
import subprocess
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from control_plane import ADDRESS, PORT, ControlPlane

from rig import ROOT, CheckError, Host, Rig, run

NAMESPACE = "/api/v1/namespaces/default"
RESTART_DELAY_S = 2
PROBE_INTERVAL_S = 2
ROLES = ("master", "storage", "gateway")
HOSTS_FILE_BYTES = 4096


@dataclass
class Pod:
    manifest: Any
    host: Host
    address: str
    tag: str
    # Runs a command in its container.
    inside: list[str]
    process: "subprocess.Popen[bytes] | None" = None
    is_ready: bool = False
    has_finished: bool = False
    start_at: float = 0
    probe_at: float = 0
    kill_at: float | None = None

    @property
    def name(self) -> str:
        return str(self.manifest["metadata"]["name"])

    @property
    def is_job(self) -> bool:
        return bool(self.manifest["spec"]["restartPolicy"] == "Never")

    @property
    def container(self) -> Any:
        (only,) = self.manifest["spec"]["containers"]
        return only


class Kubelet:
    """Within `with`, it runs the pods that the API server has. A pod that replaces another gets a
    new address and the same claims."""

    def __init__(
        self, rig: Rig, api: ControlPlane, outside: Host, images: dict[str, Path], secrets: Path
    ) -> None:
        """`images` has the binary for each tag, and `secrets` a directory for each Secret. The
        host `outside` resolves the pods' names, and probes them."""
        self.rig, self.api, self.outside, self.secrets = rig, api, outside, secrets
        self.pods: dict[str, Pod] = {}
        self.hosts: dict[str, Host] = {}
        # A pod's name, for each time that its container has ended by itself.
        self.crashed: list[str] = []
        # Pods whose containers do not start, and seem to, as on a host that hangs.
        self.held: set[str] = set()
        # The most pods of each role that have been without a process at once.
        self.most_down: Counter[str] = Counter()
        self.addresses = (f"10.3.0.{nth}" for nth in range(1, 254))
        self.stopping, self.thread = threading.Event(), threading.Thread(target=self.work)
        for tag, binary in images.items():
            run("install", "-D", binary, self.image(tag) / "cairn")
        source = ROOT / "tests/cluster/harness/no-io-uring.c"
        run("cc", "-Wall", "-Werror", "-o", rig.dir / "no-io-uring", source)
        (rig.dir / "hosts").touch(0o644)
        self.publish_names([])
        self.resolve_on(outside)

    def __enter__(self) -> None:
        self.thread.start()

    def __exit__(self, *_: object) -> None:
        self.stopping.set()
        self.thread.join()

    def image(self, tag: str) -> Path:
        return self.rig.dir / "images" / tag

    def ready(self) -> set[str]:
        return {name for name, pod in self.pods.copy().items() if pod.is_ready}

    def daemons(self) -> dict[str, Pod]:
        return {name: pod for name, pod in self.pods.copy().items() if not pod.is_job}

    def work(self) -> None:
        while not self.stopping.wait(0.3):
            manifests = {it["metadata"]["name"]: it for it in self.list("pods")}
            # A Job's pod is deleted without a grace period.
            for name in self.pods.keys() - manifests.keys():
                self.pods.pop(name).host.end()
            if new := manifests.keys() - self.pods.keys():
                self.pods |= {name: self.create(manifests[name]) for name in sorted(new)}
                self.publish_names(self.list("services"))
            for name, manifest in manifests.items():
                if self.pods[name].is_job:
                    self.run_once(self.pods[name])
                elif "deletionTimestamp" in manifest["metadata"]:
                    self.terminate(self.pods[name])
                else:
                    self.keep_running(self.pods[name])
            up = {name for name, pod in self.daemons().items() if pod.process and not pod.kill_at}
            down = (name for name in self.hosts.keys() - up if name.split("-")[1] in ROLES)
            self.most_down |= Counter(name.split("-")[1] for name in down)

    def list(self, kind: str) -> Any:
        return self.api.get(f"{NAMESPACE}/{kind}")["items"]

    def resolve_on(self, host: Host) -> None:
        host.sh(f"""
            echo 'hosts: files' >/etc/nsswitch.conf; echo 'multi on' >/etc/host.conf
            touch /etc/hosts; mount --no-mtab --bind {self.rig.dir}/hosts /etc/hosts
        """)

    def publish_names(self, services: Any) -> None:
        """A Service's name leads straight to its pods, as if each were headless."""
        lines = ["127.0.0.1 localhost"]
        for pod in self.daemons().values():
            names = [f"{pod.name}.{pod.manifest['spec']['subdomain']}"]
            for service in services:
                selector = service["spec"].get("selector")
                if selector and selector.items() <= pod.manifest["metadata"]["labels"].items():
                    names.append(service["metadata"]["name"])
            lines += [f"{pod.address} {name}.default.svc" for name in names]
        # In place and in one write, since it is mounted and being read.
        with (self.rig.dir / "hosts").open("r+") as file:
            file.write("\n".join(lines).ljust(HOSTS_FILE_BYTES, "\n"))

    def create(self, manifest: Any) -> Pod:
        name, spec, address = manifest["metadata"]["name"], manifest["spec"], next(self.addresses)
        (container,), security, node = (
            spec["containers"],
            spec["securityContext"],
            f"host-of-{name}",
        )
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": node}}
        self.api.call("POST", f"{NAMESPACE}/pods/{name}/binding", binding)
        if host := self.hosts.get(name):
            host.sh(f"ip address add {address}/24 dev lan")
        else:
            host = self.hosts[name] = self.rig.server(name, address)
            self.resolve_on(host)
            host.sh("rm -rf /etc/cairn /var/lib/cairn")
            for device in container.get("volumeDevices", []):
                self.rig.add_disk(host, device["devicePath"])
        self.mount_volumes(host, spec)

        tag = container["image"].rpartition(":")[2]
        fields = {"metadata.name": name, "status.podIP": address, "spec.nodeName": node}
        groups = ",".join(map(str, [security["fsGroup"], *security.get("supplementalGroups", [])]))
        inside = [*host.enter, f"PATH={self.image(tag)}:/usr/bin"]
        for it in container["env"]:
            value = it.get("value") or fields[it["valueFrom"]["fieldRef"]["fieldPath"]]
            inside.append(f"{it['name']}={value}")
        inside += [f"KUBERNETES_SERVICE_HOST={ADDRESS}", f"KUBERNETES_SERVICE_PORT={PORT}"]
        inside += ["setpriv", f"--reuid={security['runAsUser']}"]
        inside += [f"--regid={security['runAsGroup']}", f"--groups={groups}"]
        return Pod(manifest, host, address, tag, [*inside, str(self.rig.dir / "no-io-uring")])

    def mount_volumes(self, host: Host, spec: Any) -> None:
        volumes = {it["name"]: it for it in spec["volumes"]}
        script = ["install -m 666 /dev/null /run/container.pid"]
        for mount in spec["containers"][0]["volumeMounts"]:
            volume, path = volumes[mount["name"]], mount["mountPath"]
            if "persistentVolumeClaim" not in volume:
                script.append(f"rm -rf {path}")
            script.append(f"install -d -m 2775 -g {spec['securityContext']['fsGroup']} {path}")
            if config := volume.get("configMap"):
                files = self.api.get(f"{NAMESPACE}/configmaps/{config['name']}")["data"].items()
                script += [f"printf %s {shlex.quote(text)} >{path}/{file}" for file, text in files]
            elif "projected" in volume:
                request = f"{NAMESPACE}/serviceaccounts/{spec['serviceAccountName']}/token"
                token = self.api.call("POST", request, {"spec": {}})["status"]["token"]
                script.append(f"echo {token} >{path}/token; echo default >{path}/namespace")
                script.append(f"install -m 644 {self.api.authority} {path}/ca.crt")
            elif secret := volume.get("secret"):
                source = f"{self.secrets}/{secret['secretName']}/{{tls.crt,tls.key,ca.crt}}"
                script.append(f"install -m {secret['defaultMode']:o} {source} {path}")
        host.sh("\n".join(script))

    def run_once(self, pod: Pod) -> None:
        if not pod.process:
            container = pod.container
            pod.process = self.rig.start(container["name"], *pod.inside, *container["command"])
        elif pod.process.poll() is not None and not pod.has_finished:
            pod.has_finished = True
            status = {"phase": "Failed" if pod.process.returncode else "Succeeded"}
            # Helm may have deleted it meanwhile.
            with suppress(CheckError):
                self.api.call("PATCH", f"{NAMESPACE}/pods/{pod.name}/status", {"status": status})

    def keep_running(self, pod: Pod) -> None:
        if not pod.process:
            if time.monotonic() >= pod.start_at and pod.name not in self.held:
                own_pid = ["sh", "-c", 'echo $$ >/run/container.pid; exec "$@"', "sh"]
                command = pod.container["command"]
                pod.process = self.rig.start(pod.name, *pod.inside, *own_pid, *command)
        elif pod.process.poll() is not None:
            self.set_ready(pod, False)
            pod.process, pod.start_at = None, time.monotonic() + RESTART_DELAY_S
            self.crashed.append(pod.name)
        elif time.monotonic() >= pod.probe_at:
            if (is_ready := self.passes_probes(pod)) != pod.is_ready:
                self.set_ready(pod, is_ready)
            pod.probe_at = time.monotonic() + (PROBE_INTERVAL_S if is_ready else 0.5)

    def passes_probes(self, pod: Pod) -> bool:
        ports = {it["name"]: it["containerPort"] for it in pod.container["ports"]}
        kinds = [it for it in ("startup", "liveness", "readiness") if f"{it}Probe" in pod.container]
        probes = [pod.container[f"{kind}Probe"]["httpGet"] for kind in kinds]
        urls = [f"http://{pod.address}:{ports[it['port']]}{it['path']}" for it in probes]
        if not urls:
            return True
        try:
            run(*self.outside.enter, "curl", "--fail", "--fail-early", "--max-time", "5", *urls)
        except CheckError:
            return False
        return True

    def set_ready(self, pod: Pod, is_ready: bool) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        ready = {"type": "Ready", "status": str(is_ready), "lastTransitionTime": now}
        status = {"phase": "Running", "conditions": [ready]}
        pod.is_ready = is_ready
        self.api.call("PATCH", f"{NAMESPACE}/pods/{pod.name}/status", {"status": status})

    def terminate(self, pod: Pod) -> None:
        pod.is_ready = False
        if not pod.process or pod.process.poll() is not None:
            pod.host.sh("ip address flush dev lan")
            del self.pods[pod.name]
            self.publish_names(self.list("services"))
            self.api.call("DELETE", f"{NAMESPACE}/pods/{pod.name}", {"gracePeriodSeconds": 0})
        elif pod.kill_at is None:
            pod.kill_at = time.monotonic() + pod.manifest["spec"]["terminationGracePeriodSeconds"]
            pod.host.sh("kill -TERM $(</run/container.pid) || true")
        elif time.monotonic() > pod.kill_at:
            pod.host.sh("kill -KILL $(</run/container.pid) || true")
