//! The caller's side of a connection: it offers fast paths, and backs off after failures.

use std::convert::Infallible;
use std::future::pending;
use std::rc::Rc;

use cairn_reactor::{now, random, timeout};

use super::FastPathContext;
use super::context::{ConnectedPath, OfferResult, PortQp};
use super::decisions::{NextOffer, PathSelector, TcpCause};
use super::manager::{TransportManager, out_of_turn};
use super::probe::Prober;
use super::session::{FastPathSession, StopReason};
use crate::channel::control::{Abandon, Accept, Control, Offer, sanitize};
use crate::channel::{ChannelError, Side};
use crate::metrics::METRICS;
use crate::{Transport, shm};

/// A link on another port retries its preferred ports after this many times `hold_down_max`.
const FAILBACK_HOLD_DOWNS: u32 = 10;

/// Offers one fast path after another, for as long as the connection lasts.
pub(super) struct Caller<'a> {
    manager: &'a mut TransportManager,
    context: Rc<FastPathContext>,
    selector: PathSelector,
    prober: Prober,
    /// Assumed true until the peer has accepted an offer.
    peer_has_two_ports: bool,
    /// The latest fast path is not on the link's preferred ports.
    on_other_ports: bool,
    /// The link has been held down, so its next fast path must pass more probes.
    is_returning: bool,
    /// The last event about this link says that it is on TCP.
    is_reported: bool,
}

/// Makes a refusal's reason safe to log and to report.
fn sanitized(refusal: OfferResult) -> OfferResult {
    OfferResult { reason: sanitize(&refusal.reason), ..refusal }
}

impl<'a> Caller<'a> {
    pub(super) fn new(manager: &'a mut TransportManager) -> Self {
        Self {
            context: manager.context.clone(),
            selector: PathSelector::new(manager.context.take_preferred_port()),
            prober: Prober::new(manager),
            peer_has_two_ports: true,
            on_other_ports: false,
            is_returning: false,
            is_reported: false,
            manager,
        }
    }

    pub(super) async fn make_offers(mut self) -> Result<(), ChannelError> {
        let context = self.context.clone();
        let config = &context.node.config;
        if config.rdma.is_client() && !config.shared_memory {
            return Ok(());
        }
        loop {
            let version = context.policy_version();
            let result = self.offer().await?;
            (self.manager.observer)(Transport::Tcp, &result.reason);
            self.report(&result);
            let paths = context.port_count() << u8::from(self.peer_has_two_ports);
            let (first, longest) = (config.rdma.retry_after(), context.probing.hold_down_max);
            let received =
                match self.selector.next(result.cause, result.used_for, paths, first, longest) {
                    NextOffer::Never => return Ok(()),
                    NextOffer::Now => continue,
                    NextOffer::OnNewPolicy => self.manager.receive_or_new_policy(version).await?,
                    NextOffer::After(pause) => {
                        // Links that failed together do not all try again at once.
                        let pause = pause + pause / 64 * u32::from(random().to_le_bytes()[0] % 32);
                        let waiting = self.manager.receive_or_new_policy(context.policy_version());
                        timeout(pause.min(longest), waiting).await.unwrap_or(Ok(None))?
                    }
                };
            if received.is_some_and(|control| control != Control::Invite(())) {
                return Err(out_of_turn());
            }
            self.is_returning = true;
        }
    }

    fn report(&mut self, OfferResult { cause, reason, used_for }: &OfferResult) {
        let is_notable = used_for.is_some() || self.context.node.config.rdma.is_expected();
        let kind = match cause {
            TcpCause::Permanent | TcpCause::Failback => return,
            TcpCause::Redrawn => "link-redrawn",
            _ if !is_notable || std::mem::replace(&mut self.is_reported, true) => return,
            _ => "link-to-tcp",
        };
        record(self.manager, kind, reason);
    }

    /// Offers a fast path, and uses it until it ends. Returns early if the offer fails.
    async fn offer(&mut self) -> Result<OfferResult, ChannelError> {
        let (config, [own_port, their_port]) = (&self.context.node.config, self.selector.ports());
        let qp = self.context.create_qp(own_port).await.map_err(sanitized);
        // If RDMA is meant to work, shared memory must not hide its failure.
        let shares = config.shared_memory && !config.rdma.is_expected();
        let rendezvous = shares.then(shm::Rendezvous::open).and_then(Result::ok);
        let offer = Offer {
            rdma: qp.as_ref().ok().map(PortQp::qp_info),
            rendezvous: rendezvous.as_ref().map(|rendezvous| rendezvous.token),
            no_rdma_reason: qp.as_ref().err().map(|error| error.reason.clone()).unwrap_or_default(),
            second_port: their_port == 1,
        };
        self.manager.send(Control::Offer(offer)).await?;
        let mut answer = self.manager.receive().await?;
        // An invitation may have crossed the offer.
        if answer == Control::Invite(()) {
            answer = self.manager.receive().await?;
        }
        let connected = match (answer, qp, rendezvous) {
            (Control::Hold(reason), ..) => {
                return Ok(OfferResult::refused(TcpCause::Disabled, sanitize(&reason)));
            }
            (Control::Decline(_), Err(error), _) => return Ok(error),
            (Control::Decline(decline), ..) => return Ok(sanitized(decline.into())),
            (Control::Accept(Accept { rdma: Some(peer), two_ports, second_port }), Ok(qp), _) => {
                // Either end may have had to use another port than was asked for.
                let preferred_port = self.selector.preferred_port;
                self.on_other_ports = qp.port != preferred_port % self.context.port_count()
                    || (two_ports && usize::from(second_port) != preferred_port);
                self.peer_has_two_ports = two_ports;
                let keys = self.manager.shared.stream.keys.as_ref();
                qp.connect(&peer, Side::Caller, keys).await.map_err(|decline| decline.reason)
            }
            (Control::Accept(Accept { rdma: None, .. }), _, Some(rendezvous)) => {
                let explain = |cause| format!("cannot share memory with the peer: {cause}");
                rendezvous.receive().map(ConnectedPath::shared_memory).map_err(explain)
            }
            _ => return Err(out_of_turn()),
        };
        match connected {
            Ok(connected) => self.use_fast_path(connected).await,
            Err(reason) => {
                let abandon = Abandon { reason: reason.clone(), ..Abandon::default() };
                self.manager.send(Control::Abandon(abandon)).await?;
                self.manager.receive_abandon().await?;
                Ok(OfferResult::refused(TcpCause::Failed, reason))
            }
        }
    }

    async fn use_fast_path(
        &mut self,
        connected: ConnectedPath,
    ) -> Result<OfferResult, ChannelError> {
        let Self { manager, context, on_other_ports, prober, is_returning, is_reported, .. } = self;
        let (transport, mut session) =
            (connected.fast_path.transport, FastPathSession::begin(manager, connected));
        let run = async {
            if transport == Transport::Rdma {
                prober.admit(&mut session, *is_returning).await?;
            }
            session.switch().await?;
            *is_returning = false;
            if std::mem::take(is_reported) {
                record(session.manager, "link-restored", &format!("it is on {transport} again"));
            }
            if transport != Transport::Rdma {
                return session.wait(pending::<Infallible>()).await;
            }
            let failback_after = context.probing.hold_down_max * FAILBACK_HOLD_DOWNS;
            prober.watch(&mut session, on_other_ports.then(|| now() + failback_after)).await
        };
        let Err::<_, StopReason>(stop) = run.await;
        session.end(stop).await
    }
}

fn record(manager: &TransportManager, kind: &str, reason: &str) {
    METRICS.switches.with_label_values(&[kind]).inc();
    manager.context.node.reports.record(kind, [manager.stats.peer.clone()], reason);
}
