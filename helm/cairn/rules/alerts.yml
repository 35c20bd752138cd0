# Each alert has its entry in docs/guide/runbook.md. A `job` is one cluster.
groups:
  - name: cairn
    rules:
      - alert: CairnNoLeader
        expr: >-
          count by (job) (max_over_time(cairn_raft_leader[1d]))
          unless on (job) cairn_raft_leader == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No master of {{ $labels.job }} leads."
          runbook_url: docs/guide/runbook.md#cairnnoleader
      - alert: CairnLeaderBusy
        expr: max by (job) (cairn_raft_leader) == 1 unless on (job) cairn_cluster_health
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The leader of {{ $labels.job }} gives no figures, so other alerts cannot fire."
          runbook_url: docs/guide/runbook.md#cairnleaderbusy
      - alert: CairnUnavailable
        expr: max by (job) (cairn_cluster_health) == 2
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Some I/O of {{ $labels.job }} waits or fails."
          runbook_url: docs/guide/runbook.md#cairnunavailable
      - alert: CairnNodeDown
        expr: >-
          max by (job, node) (cairn_node_up) == 0
          unless on (job, node) cairn_node_out_of_service == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is down."
          runbook_url: docs/guide/runbook.md#cairnnodedown
      - alert: CairnDiskGone
        expr: max by (job, node, disk) (cairn_disk_gone) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Disk {{ $labels.disk }} of {{ $labels.node }} is missing or retired."
          runbook_url: docs/guide/runbook.md#cairndiskgone
      - alert: CairnDiskUnused
        expr: max by (job, instance) (cairn_chunkserver_disks_unmounted) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use a disk that its configuration lists."
          runbook_url: docs/guide/runbook.md#cairndiskunused
      - alert: CairnRepairStuck
        expr: >-
          max by (job) (cairn_cluster_degraded_chunks) > 0
          unless max by (job) (cairn_cluster_repair_left_bytes) < max by (job) (cairn_cluster_repair_left_bytes offset 5m)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Chunks of {{ $labels.job }} lack copies, and repair gains nothing."
          runbook_url: docs/guide/runbook.md#cairnrepairstuck
      - alert: CairnBlocksLost
        expr: >-
          increase(cairn_chunkserver_lost_blocks_total[1h]) > 0
          or increase(cairn_blockserver_index_pages_lost_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} found blocks that no replica has."
          runbook_url: docs/guide/runbook.md#cairnblockslost
      - alert: CairnDiskDamage
        # A mount counts a damaged area before the first scrape, so `increase` would miss it.
        expr: >-
          increase(cairn_chunkserver_damaged_replicas_total[1h]) > 2
          or (cairn_ussfs_damaged_write_ahead_areas_total > 0
            unless cairn_ussfs_damaged_write_ahead_areas_total offset 1h > 0)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps finding damaged replicas."
          runbook_url: docs/guide/runbook.md#cairndiskdamage
      - alert: CairnNoRoomForLoss
        expr: max by (job) (cairn_cluster_data_bytes > cairn_cluster_absorbable_bytes)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} could not absorb the loss of its largest failure domain."
          runbook_url: docs/guide/runbook.md#cairnnoroomforloss
      - alert: CairnFullSoon
        expr: >-
          max by (job) (cairn_cluster_data_bytes + 7 * cairn_cluster_daily_growth_bytes > cairn_cluster_usable_bytes)
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: "At its present rate, {{ $labels.job }} is full within a week."
          runbook_url: docs/guide/runbook.md#cairnfullsoon
      - alert: CairnSpaceLow
        # What is used and is not data is garbage, which GC frees as needed. 0.1.0 does not report the data.
        expr: >-
          max by (job) (cairn_cluster_usable_free_bytes / cairn_cluster_usable_bytes) < 0.2
          unless max by (job) (
            (cairn_cluster_usable_free_bytes + cairn_cluster_raw_used_bytes / 3 - cairn_cluster_data_bytes)
            / cairn_cluster_usable_bytes
          ) >= 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} is over 80% full."
          runbook_url: docs/guide/runbook.md#cairnspacelow
      - alert: CairnSpaceCritical
        expr: max by (job) (cairn_cluster_usable_free_bytes / cairn_cluster_usable_bytes) < 0.06
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} is nearly full, and writes slow down or fail."
          runbook_url: docs/guide/runbook.md#cairnspacecritical
      - alert: CairnIoErrors
        # A series may begin with errors.
        expr: >-
          sum by (job, volume) (increase(cairn_volume_io_errors_total[5m])) > 0
          or sum by (job, volume) (cairn_volume_io_errors_total unless cairn_volume_io_errors_total offset 5m) > 0
        labels: {severity: critical}
        annotations:
          summary: "I/O of {{ $labels.volume }} fails."
          runbook_url: docs/guide/runbook.md#cairnioerrors
      - alert: CairnSlowIo
        expr: sum by (job, volume) (increase(cairn_volume_io_slow_total[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.volume }} keeps having slow I/Os."
          runbook_url: docs/guide/runbook.md#cairnslowio
      - alert: CairnNodeBlacklisted
        expr: max by (job, node) (cairn_node_blacklisted) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is blacklisted."
          runbook_url: docs/guide/runbook.md#cairnnodeblacklisted
      - alert: CairnPfcStorm
        expr: cairn_watchdog_storm == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.interface }} of {{ $labels.instance }} is in a PFC storm."
          runbook_url: docs/guide/runbook.md#cairnpfcstorm
      - alert: CairnLinksFlapping
        expr: >-
          sum by (job, instance) (increase(cairn_fabric_switches_total{kind="link-to-tcp"}[3m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Links of {{ $labels.instance }} keep moving to TCP."
          runbook_url: docs/guide/runbook.md#cairnlinksflapping
      - alert: CairnNicDrift
        expr: cairn_watchdog_drifted_settings > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A NIC of {{ $labels.instance }} is not set up as expected."
          runbook_url: docs/guide/runbook.md#cairnnicdrift
      - alert: CairnLeaderChanges
        expr: max by (job) (changes(cairn_raft_term[10m])) > 4
        labels: {severity: warning}
        annotations:
          summary: "The masters of {{ $labels.job }} keep electing."
          runbook_url: docs/guide/runbook.md#cairnleaderchanges
      - alert: CairnMasterSpaceLow
        expr: >-
          max by (job, instance) (cairn_master_space_low) == 1
          or max by (job, instance) (predict_linear(cairn_master_free_bytes[1h], 4 * 3600)) < 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The master on {{ $labels.instance }} is running out of room."
          runbook_url: docs/guide/runbook.md#cairnmasterspacelow
      - alert: CairnRoleFailed
        expr: max by (job, instance, role) (cairn_role_failed) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "A role of {{ $labels.instance }} has failed."
          runbook_url: docs/guide/runbook.md#cairnrolefailed
      - alert: CairnLogDropped
        expr: max by (job, instance) (increase(cairn_log_dropped_lines_total[10m])) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops lines of its log."
          runbook_url: docs/guide/runbook.md#cairnlogdropped
      - alert: CairnCredentialExpiring
        expr: max by (job, instance) (cairn_credential_expiring or cairn_credential_unusable) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The credential of {{ $labels.instance }} needs renewing."
          runbook_url: docs/guide/runbook.md#cairncredentialexpiring
      - alert: CairnRestoreUnfinished
        expr: max by (job) (cairn_cluster_restoring) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The restoring of {{ $labels.job }} is not finished."
          runbook_url: docs/guide/runbook.md#cairnrestoreunfinished
