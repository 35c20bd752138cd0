image:
  # No image is published. Build one with the Dockerfile, and name it here.
  repository: cairn
  # The chart's appVersion, if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Existing Secrets with tls.crt, tls.key and ca.crt, from `cairn init` or cert-manager.
credentials:
  # A credential of the role `node`, for all masters and storage nodes.
  node: cairn-node
  # A client credential with `--volume '*'`, and `--host` for the names that NBD clients use.
  gateway: cairn-gateway

log:
  level: info
  format: json

# RuntimeDefault forbids io_uring on most runtimes, and Cairn then uses its slower portable driver.
# For full speed give a Localhost profile that allows it, or Unconfined.
seccompProfile:
  type: RuntimeDefault

# Each `config` is merged into that role's configuration file: top-level keys, and a map per section.
masters:
  # 1, 3 or 5. After the first start, change it only together with `cairn master add` or `remove`.
  replicas: 3
  storageClass: ""
  size: 8Gi
  # Runs `sleep` in place of the masters, so that a backup can be restored into a directory.
  paused: false
  config: {}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []

storage:
  # Each pod runs on a separate host, which is its failure domain.
  replicas: 3
  # With null, a pod sizes itself from its limits, or else from its whole host. It cannot see requests.
  threads: 2
  # Each pod claims this many raw block volumes, which should be local disks.
  disks:
    count: 1
    storageClass: local-disks
    size: 100Gi
    # The group that owns the hosts' block devices.
    group: 6
  hostNetwork: false
  # The pause between a pod becoming ready, which waits for repair, and the next pod's restart.
  minReadySeconds: 10
  rdma:
    # The pod's address must be on the NIC, which usually takes `hostNetwork`.
    enabled: false
    # The resource that the cluster's RDMA device plugin offers.
    resource: rdma/hca_shared_devices_a
  spdk:
    # The image must be built with SPDK. The pods are privileged, and claim no volumes.
    enabled: false
    # Disks such as spdk://0000:5e:00.0/1. Every host must have them, bound to vfio-pci.
    disks: []
    hugePages: 1Gi
  config: {}
  # Indexes can grow to an eighth of the memory limit, or of the host's memory if there is none.
  resources:
    requests: {cpu: "2", memory: 2Gi}
  nodeSelector: {}
  tolerations: []
  annotations: {}

gateways:
  replicas: 1
  threads: 1
  hostNetwork: false
  # A volume has one writer, so all clients of a volume must use the same gateway. Each gateway has
  # its own name in the headless Service.
  serviceType: ClusterIP
  config: {}
  resources:
    requests: {cpu: 500m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []

# `serviceMonitor` and `rules` need the Prometheus operator. `dashboards` needs Grafana's sidecar.
monitoring:
  serviceMonitor: false
  rules: false
  dashboards: false
  # For the ServiceMonitor and the PrometheusRule, so that Prometheus selects them.
  labels: {}
  interval: 15s
  # Where alerts link to.
  runbook: docs/guide/runbook.md
