//! A connection's unanswered requests, kept so that the next program can repeat them after a
//! reload.

use std::{collections::VecDeque, io};

use cairn_reactor::Buf;
use slab::Slab;

use crate::nbd::{
    request::Request,
    saved::{SavedBacklog, SavedRequest},
};

/// Requests that are being carried out.
#[derive(Default)]
pub struct InFlightRequests {
    /// Each with its place in the order of arrival, and its payload.
    requests: Slab<(u64, Request, Buf)>,
    arrivals: u64,
}

impl InFlightRequests {
    pub fn insert(&mut self, request: Request, payload: Buf) -> usize {
        self.arrivals += 1;
        self.requests.insert((self.arrivals, request, payload))
    }

    pub fn remove(&mut self, key: usize) {
        self.requests.remove(key);
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }
}

/// Requests that have been taken from the stream and not yet started. See [`SavedBacklog`].
#[derive(Default)]
pub struct Backlog {
    pub unanswered: VecDeque<(Request, Buf)>,
    pub receiving: Option<Request>,
    pub skipped_bytes: usize,
}

impl Backlog {
    /// Overlapping changes keep their order, since none is answered before an earlier one.
    pub fn save(&self, in_flight: &InFlightRequests) -> SavedBacklog {
        let mut started: Vec<_> = in_flight.requests.iter().map(|(_, entry)| entry).collect();
        started.sort_unstable_by_key(|(arrival, ..)| arrival);
        let save = |request: &Request, payload: &[u8]| SavedRequest {
            header: request.encode(),
            payload: payload.to_vec(),
        };
        let started = started.into_iter().map(|(_, request, payload)| save(request, payload));
        let waiting = self.unanswered.iter().map(|(request, payload)| save(request, payload));
        SavedBacklog {
            unanswered: started.chain(waiting).collect(),
            receiving: self.receiving.map(|request| save(&request, &[])),
            skipped_bytes: self.skipped_bytes as u64,
        }
    }

    pub fn restore(saved: SavedBacklog) -> io::Result<Self> {
        let malformed = || io::Error::other("a saved request is malformed");
        let header = |saved: &SavedRequest| Request::parse(&saved.header).ok_or_else(malformed);
        let whole = |saved: SavedRequest| match header(&saved)? {
            request if request.payload_bytes() != saved.payload.len() => Err(malformed()),
            request => Ok((request, Buf::copy_from(&saved.payload))),
        };
        Ok(Self {
            unanswered: saved.unanswered.into_iter().map(whole).collect::<Result<_, _>>()?,
            receiving: saved.receiving.as_ref().map(header).transpose()?,
            skipped_bytes: saved.skipped_bytes.try_into().map_err(|_| malformed())?,
        })
    }
}
