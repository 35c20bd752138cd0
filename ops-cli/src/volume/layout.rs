//! The options that `volume create` and `volume import` share.

use cairn_admin::volume::Layout;

/// How a new volume is stored.
#[derive(Debug, clap::Args)]
pub struct LayoutOptions {
    /// How much of the volume one thread serves, from 16M to 256G [default: 32G]
    #[arg(long, value_name = "SIZE", value_parser = cairn_config::parse_size)]
    segment_size: Option<u64>,
    /// How many segments share each range of addresses; 1 is cheapest for small writes [default: 4]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=16))]
    stripe_width: Option<u32>,
    /// 2x or 3x for copies, or rsK+M such as rs4+2 for erasure coding [default: 3x]
    #[arg(long, value_name = "SCHEME")]
    redundancy: Option<String>,
}

impl From<LayoutOptions> for Layout {
    fn from(LayoutOptions { segment_size, stripe_width, redundancy }: LayoutOptions) -> Self {
        Self { segment_bytes: segment_size, stripe_width, redundancy }
    }
}
