//! The tables that a command may change.

use super::nodes::NodeTable;
use crate::{
    block_master::BlockTable,
    chunk_master::ChunkTable,
    stored::{Cluster, Service},
};

/// The state's tables, lent to one command. The command's first line names those that it uses.
pub struct Tables<'a> {
    pub cluster: &'a mut Cluster,
    pub nodes: &'a mut NodeTable,
    pub blocks: &'a mut BlockTable,
    pub chunks: &'a mut ChunkTable,
    pub service: &'a mut Service,
}
