//! What the drivers call their counters.

use std::collections::BTreeMap;

/// The pseudo-priority of pauses that are not counted by priority.
pub const WHOLE_PORT: u8 = 8;

/// Received pause frames in mlx5, mlx4, bnxt_en, ice, i40e and qede. `#` is the priority.
const FRAMES: [&str; 9] = [
    "rx_prio#_pause",
    "rx_global_pause",
    "rx_pause_prio_#",
    "rx_pfc_ena_frames_pri#",
    "rx_pause_frames",
    "rx_priority_#_xoff.nic",
    "link_xoff_rx.nic",
    "port.rx_priority_#_xoff_rx",
    "port.link_xoff_rx",
];
/// The counter of the PFC frames of all priorities together.
const ALL_PFC_FRAMES: &str = "rx_pfc_frames";
/// Counters of the microseconds for which pause frames stopped the port.
const DURATIONS: [&str; 4] = [
    "rx_prio#_pause_duration",
    "rx_global_pause_duration",
    "rx_pause_duration_prio_#",
    "pfc_pri#_rx_duration_us",
];

pub const OUT_OF_SEQUENCE: &str = "out_of_sequence";
pub const RETRANSMITS: &str = "retransmits";

/// The files of a port's `hw_counters`, by meaning: mlx5_ib, bnxt_re, irdma and rxe.
pub const RDMA: [(&str, &[&str]); 6] = [
    ("cnp_received", &["rp_cnp_handled", "rx_cnp_pkts", "cnpHandled"]),
    ("cnp_sent", &["np_cnp_sent", "tx_cnp_pkts", "cnpSent"]),
    ("ecn_marked", &["np_ecn_marked_roce_packets", "rx_ecn_marked_pkts", "RxECNMrkd"]),
    (OUT_OF_SEQUENCE, &["out_of_sequence", "oos_drop_count", "out_of_seq_request"]),
    (
        RETRANSMITS,
        &[
            "packet_seq_err",
            "implied_nak_seq_err",
            "local_ack_timeout_err",
            "roce_adp_retrans",
            "seq_err_naks_rcvd",
            "to_retransmits",
            "rcvd_seq_err",
            "completer_retry_err",
        ],
    ),
    (
        "retries_exceeded",
        &["req_transport_retries_exceeded", "max_retry_exceeded", "retry_exceeded_err"],
    ),
];

/// The totals of one priority, as far as the driver keeps them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pauses {
    pub frames: Option<u64>,
    pub duration_us: Option<u64>,
}

/// One interface's pause counters, by priority.
pub type Reading = BTreeMap<u8, Pauses>;

fn priority_in(name: &str, patterns: &[&str]) -> Option<u8> {
    patterns.iter().find_map(|pattern| match pattern.split_once('#') {
        None => (name == *pattern).then_some(WHOLE_PORT),
        Some((before, after)) => {
            let digit = name.strip_prefix(before)?.strip_suffix(after)?;
            digit.parse().ok().filter(|&priority| priority < WHOLE_PORT)
        }
    })
}

/// Picks the pauses out of an interface's statistics.
pub fn pauses(statistics: impl IntoIterator<Item = (impl AsRef<str>, u64)>) -> Reading {
    let (mut reading, mut all_pfc) = (Reading::new(), None);
    for (name, value) in statistics {
        if name.as_ref() == ALL_PFC_FRAMES {
            all_pfc = Some(value);
        } else if let Some(priority) = priority_in(name.as_ref(), &FRAMES) {
            let frames = reading.entry(priority).or_default().frames.get_or_insert(0);
            *frames = frames.saturating_add(value);
        } else if let Some(priority) = priority_in(name.as_ref(), &DURATIONS) {
            reading.entry(priority).or_default().duration_us = Some(value);
        }
    }
    // bnxt_en counts these by priority too.
    if let Some(frames) = all_pfc.filter(|_| reading.keys().all(|&priority| priority == WHOLE_PORT))
    {
        let sum = reading.entry(WHOLE_PORT).or_default().frames.get_or_insert(0);
        *sum = sum.saturating_add(frames);
    }
    reading
}

/// Parses the output of `ethtool -S`. An unterminated last line may be cut short, and is skipped.
pub fn parse_statistics(text: &str) -> impl Iterator<Item = (&str, u64)> {
    text.split_inclusive('\n').filter_map(|line| {
        let (name, value) = line.strip_suffix('\n')?.rsplit_once(':')?;
        Some((name.trim(), value.trim().parse().ok()?))
    })
}

/// A counter's increase. `None` if it is missing from either reading, or has been reset.
pub fn increase(before: Option<u64>, after: Option<u64>) -> Option<u64> {
    after?.checked_sub(before?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn received_pauses_are_found_under_each_driver_s_names() {
        let (both, frames) = ((Some(7), Some(900)), (Some(7), None));
        for (lines, priority, (frames, duration_us)) in [
            (
                "rx_prio3_pause: 7|rx_prio3_pause_duration: 900|rx_prio3_pause_transition: 2",
                3,
                both,
            ),
            ("rx_global_pause: 7|rx_global_pause_duration: 900|tx_global_pause: 1", 8, both),
            ("rx_pause_prio_5: 7|rx_pause_duration_prio_5: 900|tx_pause_prio_5: 1", 5, both),
            ("rx_pfc_frames: 7|rx_pfc_ena_frames_pri3: 7|pfc_pri3_rx_duration_us: 900", 3, both),
            ("rx_priority_0_xoff.nic: 7|rx_priority_0_xon.nic: 3", 0, frames),
            ("port.rx_priority_3_xoff_rx: 7|port.tx_priority_3_xoff_tx: 1", 3, frames),
            ("rx_pause_frames: 3|rx_pfc_frames: 4|rx_prio9_pause: 1|rx_prio1_pause: x", 8, frames),
        ] {
            let text =
                format!("NIC statistics:|{lines}|rx_prio2_pause: 1").replace('|', "\r\n     ");
            let expected = Reading::from([(priority, Pauses { frames, duration_us })]);
            assert_eq!(pauses(parse_statistics(&text)), expected, "{lines}");
        }
        for name in ["link_xoff_rx.nic", "port.link_xoff_rx", "rx_pause_frames"] {
            let reading = pauses([("rx_priority_0_xoff.nic", 0), (name, 5)]);
            assert_eq!(reading[&WHOLE_PORT].frames, Some(5));
        }
    }
}
