# For `promtool test rules`. Each alert is quiet for twenty minutes, and then has its cause.
rule_files: [../../helm/cairn/rules/alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'cairn_raft_leader{job="c",instance="m"}', values: 1x20 0x20}
    alert_rule_test:
      - {alertname: CairnNoLeader, eval_time: 19m}
      - alertname: CairnNoLeader
        eval_time: 39m
        exp_alerts:
          - exp_labels: {job: c, severity: critical}
            exp_annotations:
              summary: "No master of c leads."
              runbook_url: docs/guide/runbook.md#cairnnoleader
  - interval: 1m
    input_series:
      - {series: 'cairn_raft_leader{job="c",instance="m"}', values: 1x40}
      - {series: 'cairn_cluster_health{job="c",instance="m"}', values: 0x20 stale}
    alert_rule_test:
      - {alertname: CairnLeaderBusy, eval_time: 19m}
      - alertname: CairnLeaderBusy
        eval_time: 39m
        exp_alerts:
          - exp_labels: {job: c, severity: warning}
            exp_annotations:
              summary: "The leader of c gives no figures, so other alerts cannot fire."
              runbook_url: docs/guide/runbook.md#cairnleaderbusy
  - interval: 1m
    input_series:
      - {series: 'cairn_cluster_health{job="c"}', values: 1x20 2x20}
    alert_rule_test:
      - {alertname: CairnUnavailable, eval_time: 19m}
      - alertname: CairnUnavailable
        eval_time: 39m
        exp_alerts:
          - exp_labels: {job: c, severity: critical}
            exp_annotations:
              summary: "Some I/O of c waits or fails."
              runbook_url: docs/guide/runbook.md#cairnunavailable
  - interval: 1m
    input_series:
      - {series: 'cairn_node_up{job="c",node="a"}', values: 1x20 0x20}
      - {series: 'cairn_node_up{job="c",node="b"}', values: 0x40}
      - {series: 'cairn_node_out_of_service{job="c",node="b"}', values: 1x40}
    alert_rule_test:
      - {alertname: CairnNodeDown, eval_time: 19m}
      - alertname: CairnNodeDown
        eval_time: 39m
        exp_alerts:
          - exp_labels: {job: c, node: a, severity: warning}
            exp_annotations:
              summary: "a is down."
              runbook_url: docs/guide/runbook.md#cairnnodedown
  - interval: 1m
    input_series:
      - {series: 'cairn_disk_gone{job="c",node="a",disk="1f"}', values: 0x20 1x20}
    alert_rule_test:
      - {alertname: CairnDiskGone, eval_time: 19m}
      - alertname: CairnDiskGone
        eval_time: 39m
        exp_alerts:
          - exp_labels: {job: c, node: a, disk: 1f, severity: warning}
            exp_annotations:
              summary: "Disk 1f of a is missing or retired."
              runbook_url: docs/guide/runbook.md#cairndiskgone
  - interval: 1m
    input_series:
      - {series: 'cairn_chunkserver_disks_unmounted{job="c",instance="a"}', values: 0x20 1x20}
    alert_rule_test:
      - {alertname: CairnDiskUnused, eval_time: 19m}
      - alertname: CairnDiskUnused
        eval_time: 39m
        exp_alerts:
          - exp_labels: {job: c, instance: a, severity: warning}
            exp_annotations:
              summary: "a cannot use a disk that its configuration lists."
              runbook_url: docs/guide/runbook.md#cairndiskunused
  - interval: 1m
    input_series:
      - {series: 'cairn_cluster_degraded_chunks{job="c"}', values: 9x40}
      - {series: 'cairn_cluster_repair_left_bytes{job="c"}', values: 100-1x20 80x20}
    alert_rule_test:
      - {alertname: CairnRepairStuck, eval_time: 19m}
      - alertname: CairnRepairStuck
        eval_time: 39m
        exp_alerts:
          - exp_labels: {job: c, severity: warning}
            exp_annotations:
              summary: "Chunks of c lack copies, and repair gains nothing."
              runbook_url: docs/guide/runbook.md#cairnrepairstuck
  - interval: 1m
    input_series:
      - {series: 'cairn_chunkserver_lost_blocks_total{job="c",instance="a"}', values: 0x20 3x20}
    alert_rule_test:
      - {alertname: CairnBlocksLost, eval_time: 19m}
      - alertname: CairnBlocksLost
        eval_time: 39m
        exp_alerts:
          - exp_labels: {job: c, instance: a, severity: critical}
            exp_annotations:
              summary: "a found blocks that no replica has."
              runbook_url: docs/guide/runbook.md#cairnblockslost
  - interval: 1m
    input_series:
      - {series: 'cairn_chunkserver_damaged_replicas_total{job="c",instance="a"}', values: 0x20 9x20}
    alert_rule_test:
      - {alertname: CairnDiskDamage, eval_time: 19m}
      - alertname: CairnDiskDamage
        eval_time: 39m
        exp_alerts:
          - exp_labels: {job: c, instance: a, severity: warning}
            exp_annotations:
              summary: "a keeps finding damaged replicas."
              runbook_url: docs/guide/runbook.md#cairndiskdamage
  - interval: 1m
    input_series:
      - {series: 'cairn_blockserver_index_pages_lost_total{job="c",instance="a"}', values: 0x20 1x20}
      - {series: 'cairn_ussfs_damaged_write_ahead_areas_total{job="c",instance="a"}', values: 1x90}
    alert_rule_test:
      - alertname: CairnBlocksLost
        eval_time: 39m
        exp_alerts:
          - exp_labels: {job: c, instance: a, severity: critical}
            exp_annotations:
              summary: "a found blocks that no replica has."
              runbook_url: docs/guide/runbook.md#cairnblockslost
      - alertname: CairnDiskDamage
        eval_time: 1m
        exp_alerts:
          - exp_labels: {job: c, instance: a, severity: warning}
            exp_annotations:
              summary: "a keeps finding damaged replicas."
              runbook_url: docs/guide/runbook.md#cairndiskdamage
      - {alertname: CairnDiskDamage, eval_time: 70m}
  - interval: 1m
    input_series:
      - {series: 'cairn_cluster_data_bytes{job="c"}', values: 60x20 75x20}
      - {series: 'cairn_cluster_absorbable_bytes{job="c"}', values: 65x40}
    alert_rule_test:
      - {alertname: CairnNoRoomForLoss, eval_time: 19m}
      - alertname: CairnNoRoomForLoss
        eval_time: 39m
        exp_alerts:
          - exp_labels: {job: c, severity: warning}
            exp_annotations:
              summary: "c could not absorb the loss of its largest failure domain."
              runbook_url: docs/guide/runbook.md#cairnnoroomforloss
  - interval: 1m
    input_series:
      - {series: 'cairn_cluster_data_bytes{job="c"}', values: 50x800}
      - {series: 'cairn_cluster_daily_growth_bytes{job="c"}', values: 7x400 8x400}
      - {series: 'cairn_cluster_usable_bytes{job="c"}', values: 100x800}
    alert_rule_test:
      - {alertname: CairnFullSoon, eval_time: 399m}
      - alertname: CairnFullSoon
        eval_time: 799m
        exp_alerts:
          - exp_labels: {job: c, severity: warning}
            exp_annotations:
              summary: "At its present rate, c is full within a week."
              runbook_url: docs/guide/runbook.md#cairnfullsoon
  - interval: 1m
    input_series:
      - {series: 'cairn_cluster_usable_free_bytes{job="c"}', values: 50x20 15x20}
      - {series: 'cairn_cluster_usable_bytes{job="c"}', values: 100x40}
    alert_rule_test:
      - {alertname: CairnSpaceLow, eval_time: 19m}
      - alertname: CairnSpaceLow
        eval_time: 39m
        exp_alerts:
          - exp_labels: {job: c, severity: warning}
            exp_annotations:
              summary: "c is over 80% full."
              runbook_url: docs/guide/runbook.md#cairnspacelow
  - interval: 1m
    input_series:
      - {series: 'cairn_cluster_usable_free_bytes{job="c"}', values: 10x40}
      - {series: 'cairn_cluster_usable_bytes{job="c"}', values: 100x40}
      - {series: 'cairn_cluster_raw_used_bytes{job="c"}', values: 270x40}
      - {series: 'cairn_cluster_data_bytes{job="c"}', values: 70x20 85x20}
    alert_rule_test:
      - {alertname: CairnSpaceLow, eval_time: 19m}
      - alertname: CairnSpaceLow
        eval_time: 39m
        exp_alerts:
          - exp_labels: {job: c, severity: warning}
            exp_annotations:
              summary: "c is over 80% full."
              runbook_url: docs/guide/runbook.md#cairnspacelow
  - interval: 1m
    input_series:
      - {series: 'cairn_cluster_usable_free_bytes{job="c"}', values: 15x20 2x20}
      - {series: 'cairn_cluster_usable_bytes{job="c"}', values: 100x40}
    alert_rule_test:
      - {alertname: CairnSpaceCritical, eval_time: 19m}
      - alertname: CairnSpaceCritical
        eval_time: 39m
        exp_alerts:
          - exp_labels: {job: c, severity: critical}
            exp_annotations:
              summary: "c is nearly full, and writes slow down or fail."
              runbook_url: docs/guide/runbook.md#cairnspacecritical
  - interval: 1m
    input_series:
      - {series: 'cairn_volume_io_errors_total{job="c",volume="v"}', values: 0x20 0+1x20}
      - {series: 'cairn_volume_io_errors_total{job="c",volume="w"}', values: _x37 3x3}
    alert_rule_test:
      - {alertname: CairnIoErrors, eval_time: 19m}
      - alertname: CairnIoErrors
        eval_time: 39m
        exp_alerts:
          - exp_labels: {job: c, volume: v, severity: critical}
            exp_annotations:
              summary: "I/O of v fails."
              runbook_url: docs/guide/runbook.md#cairnioerrors
          - exp_labels: {job: c, volume: w, severity: critical}
            exp_annotations:
              summary: "I/O of w fails."
              runbook_url: docs/guide/runbook.md#cairnioerrors
  - interval: 1m
    input_series:
      - {series: 'cairn_volume_io_slow_total{job="c",volume="v",stage="server"}', values: 0x5 1x14 1+1x20}
    alert_rule_test:
      - {alertname: CairnSlowIo, eval_time: 19m}
      - alertname: CairnSlowIo
        eval_time: 39m
        exp_alerts:
          - exp_labels: {job: c, volume: v, severity: warning}
            exp_annotations:
              summary: "v keeps having slow I/Os."
              runbook_url: docs/guide/runbook.md#cairnslowio
  - interval: 1m
    input_series:
      - {series: 'cairn_node_blacklisted{job="c",node="a"}', values: 0x20 1x20}
    alert_rule_test:
      - {alertname: CairnNodeBlacklisted, eval_time: 19m}
      - alertname: CairnNodeBlacklisted
        eval_time: 39m
        exp_alerts:
          - exp_labels: {job: c, node: a, severity: warning}
            exp_annotations:
              summary: "a is blacklisted."
              runbook_url: docs/guide/runbook.md#cairnnodeblacklisted
  - interval: 1m
    input_series:
      - {series: 'cairn_watchdog_storm{job="c",instance="a",interface="eth0"}', values: 0x20 1x20}
    alert_rule_test:
      - {alertname: CairnPfcStorm, eval_time: 19m}
      - alertname: CairnPfcStorm
        eval_time: 39m
        exp_alerts:
          - exp_labels: {job: c, instance: a, interface: eth0, severity: warning}
            exp_annotations:
              summary: "eth0 of a is in a PFC storm."
              runbook_url: docs/guide/runbook.md#cairnpfcstorm
  - interval: 1m
    input_series:
      - {series: 'cairn_fabric_switches_total{job="c",instance="a",kind="link-to-tcp"}', values: 0x5 50x14 50+1x20}
    alert_rule_test:
      - {alertname: CairnLinksFlapping, eval_time: 19m}
      - alertname: CairnLinksFlapping
        eval_time: 39m
        exp_alerts:
          - exp_labels: {job: c, instance: a, severity: warning}
            exp_annotations:
              summary: "Links of a keep moving to TCP."
              runbook_url: docs/guide/runbook.md#cairnlinksflapping
  - interval: 1m
    input_series:
      - {series: 'cairn_watchdog_drifted_settings{job="c",instance="a"}', values: 0x20 1x20}
    alert_rule_test:
      - {alertname: CairnNicDrift, eval_time: 19m}
      - alertname: CairnNicDrift
        eval_time: 39m
        exp_alerts:
          - exp_labels: {job: c, instance: a, severity: warning}
            exp_annotations:
              summary: "A NIC of a is not set up as expected."
              runbook_url: docs/guide/runbook.md#cairnnicdrift
  - interval: 1m
    input_series:
      - {series: 'cairn_raft_term{job="c",instance="m"}', values: 1x20 1+1x20}
    alert_rule_test:
      - {alertname: CairnLeaderChanges, eval_time: 19m}
      - alertname: CairnLeaderChanges
        eval_time: 39m
        exp_alerts:
          - exp_labels: {job: c, severity: warning}
            exp_annotations:
              summary: "The masters of c keep electing."
              runbook_url: docs/guide/runbook.md#cairnleaderchanges
  - interval: 1m
    input_series:
      - {series: 'cairn_master_space_low{job="c",instance="a"}', values: 0x20 1x20}
    alert_rule_test:
      - {alertname: CairnMasterSpaceLow, eval_time: 19m}
      - alertname: CairnMasterSpaceLow
        eval_time: 39m
        exp_alerts:
          - exp_labels: {job: c, instance: a, severity: warning}
            exp_annotations:
              summary: "The master on a is running out of room."
              runbook_url: docs/guide/runbook.md#cairnmasterspacelow
  - interval: 1m
    input_series:
      - {series: 'cairn_role_failed{job="c",instance="a",role="master"}', values: 0x20 1x20}
    alert_rule_test:
      - {alertname: CairnRoleFailed, eval_time: 19m}
      - alertname: CairnRoleFailed
        eval_time: 39m
        exp_alerts:
          - exp_labels: {job: c, instance: a, role: master, severity: warning}
            exp_annotations:
              summary: "A role of a has failed."
              runbook_url: docs/guide/runbook.md#cairnrolefailed
  - interval: 1m
    input_series:
      - {series: 'cairn_log_dropped_lines_total{job="c",instance="a"}', values: 0x20 1+1x20}
    alert_rule_test:
      - {alertname: CairnLogDropped, eval_time: 19m}
      - alertname: CairnLogDropped
        eval_time: 39m
        exp_alerts:
          - exp_labels: {job: c, instance: a, severity: warning}
            exp_annotations:
              summary: "a drops lines of its log."
              runbook_url: docs/guide/runbook.md#cairnlogdropped
  - interval: 1m
    input_series:
      - {series: 'cairn_credential_expiring{job="c",instance="a",certificate="own"}', values: 0x20 1x20}
    alert_rule_test:
      - {alertname: CairnCredentialExpiring, eval_time: 19m}
      - alertname: CairnCredentialExpiring
        eval_time: 39m
        exp_alerts:
          - exp_labels: {job: c, instance: a, severity: warning}
            exp_annotations:
              summary: "The credential of a needs renewing."
              runbook_url: docs/guide/runbook.md#cairncredentialexpiring
  - interval: 1m
    input_series:
      - {series: 'cairn_cluster_restoring{job="c"}', values: 0x20 1x20}
    alert_rule_test:
      - {alertname: CairnRestoreUnfinished, eval_time: 19m}
      - alertname: CairnRestoreUnfinished
        eval_time: 39m
        exp_alerts:
          - exp_labels: {job: c, severity: warning}
            exp_annotations:
              summary: "The restoring of c is not finished."
              runbook_url: docs/guide/runbook.md#cairnrestoreunfinished
