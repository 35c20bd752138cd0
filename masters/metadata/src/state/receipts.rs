//! The outcomes of recent commands by their tokens, so that a retried command takes effect once.

use std::collections::{BTreeMap, VecDeque};

use crate::stored::Receipt;

/// How many tokens are remembered. A retry comes within seconds, long before its token is gone.
const RECEIPTS_MAX: usize = 8192;

/// The identifier, epoch or generation that a command issued or concerned, or else 0.
pub type Issued = u64;

/// What each of the latest commands with a token issued.
#[derive(Debug, Default)]
pub struct Receipts {
    issued: BTreeMap<u64, Issued>,
    /// The oldest first.
    tokens: VecDeque<u64>,
}

impl Receipts {
    pub fn get(&self, token: u64) -> Option<Issued> {
        self.issued.get(&token).copied()
    }

    pub fn records(&self) -> Vec<Receipt> {
        self.tokens.iter().map(|&token| Receipt { token, issued: self.issued[&token] }).collect()
    }

    /// Makes a command with this token do nothing, if it has not been applied yet.
    pub fn cancel(&mut self, token: u64) {
        if self.get(token).is_none() {
            self.keep(Receipt { token, issued: 0 });
        }
    }

    pub fn keep(&mut self, receipt: Receipt) {
        if receipt.token == 0 {
            return;
        }
        self.issued.insert(receipt.token, receipt.issued);
        self.tokens.push_back(receipt.token);
        if self.tokens.len() > RECEIPTS_MAX
            && let Some(oldest) = self.tokens.pop_front()
        {
            self.issued.remove(&oldest);
        }
    }
}
