"""Kubernetes's own API server, etcd and controllers, on one host of a rig."""

import json
import secrets
from typing import Any

from rig import Host, Rig, eventually, expect, run

ADDRESS, PORT = "10.3.0.254", 6443
SERVER = f"https://{ADDRESS}:{PORT}"


class ControlPlane:
    """`helm` on the host finds it through ~/.kube/config. The host must have `ADDRESS`."""

    def __init__(self, rig: Rig, host: Host) -> None:
        home, token = rig.dir / "kube", secrets.token_hex()
        home.mkdir(mode=0o700)
        (home / "tokens").write_text(f"{token},admin,1,system:masters\n")
        run("openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", home / "key")
        server = f"""kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir={home}
            --bind-address={ADDRESS} --advertise-address={ADDRESS} --endpoint-reconciler-type=none
            --authorization-mode=RBAC
            --token-auth-file={home}/tokens --service-cluster-ip-range=10.2.0.0/24
            --service-account-issuer=test --service-account-key-file={home}/key
            --service-account-signing-key-file={home}/key --allow-privileged"""
        rig.start("etcd", *host.enter, "etcd", f"--data-dir={home}/etcd")
        rig.start("apiserver", *host.enter, *server.split())
        self.authority = authority = f"{home}/apiserver.crt"
        self.curl = [*host.enter, "curl", "-sS", "--fail-with-body", "--cacert", authority]
        self.curl += ["-H", f"Authorization: Bearer {token}"]
        cluster = {"server": SERVER, "certificate-authority": authority}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (home / "config").write_text(json.dumps(config))
        host.sh(f"install -Dm600 {home}/config ~/.kube/config")
        eventually(lambda: run(*self.curl, f"{SERVER}/readyz"))
        controllers = f"""kube-controller-manager --kubeconfig={home}/config --secure-port=0
            --leader-elect=false
            --controllers=statefulset,serviceaccount,disruption,job,garbagecollector"""
        rig.start("controllers", *host.enter, *controllers.split())

    def get(self, path: str) -> Any:
        return json.loads(run(*self.curl, SERVER + path))

    def call(self, method: str, path: str, body: object) -> Any:
        kind = "merge-patch+json" if method == "PATCH" else "json"
        flags = ["-X", method, "-H", f"Content-Type: application/{kind}"]
        return json.loads(run(*self.curl, *flags, "--data", json.dumps(body), SERVER + path))

    def add_kind(self, kind: str) -> None:
        """A kind of the Prometheus operator's, without its schema."""
        group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
        schema = {
            "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        }
        spec = {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        }
        body = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
        self.call("POST", path, body)
        eventually(lambda: expect(plural in str(self.get(f"/apis/{group}/v1")), f"no {kind}"))
