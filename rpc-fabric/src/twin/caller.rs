//! The caller's side of a connection: it offers fast paths, and backs off after failures.

use std::convert::Infallible;
use std::future::pending;
use std::rc::Rc;

use cairn_reactor::{now, random, timeout};

use super::Means;
use super::control::{Abandon, Accept, Control, Decline, Offer, tidy};
use super::means::{End, Excuse, Route};
use super::probe::Prober;
use super::steward::{Steward, out_of_turn};
use super::tour::{Ending, Stop, Tour};
use super::verdict::{Cause, Course, Next};
use crate::channel::ChannelError;
use crate::metrics::METRICS;
use crate::{Transport, shm};

/// A link on another port retries its preferred ports after this many times `hold_down_max`.
const HOMING_HOLD_DOWNS: u32 = 10;

/// Offers one fast path after another, for as long as the connection lasts.
pub(super) struct Caller<'a> {
    steward: &'a mut Steward,
    means: Rc<Means>,
    course: Course,
    prober: Prober,
    /// Assumed true until the peer has accepted an offer.
    peer_has_two_ports: bool,
    /// The latest fast path is not on the link's preferred ports.
    is_away: bool,
    /// The link has been held down, so its next fast path must pass more probes.
    is_returning: bool,
    /// The last event about this link says that it is on TCP.
    is_reported: bool,
}

fn refused(cause: Cause, reason: String) -> Ending {
    Ending { cause, reason, carried: None }
}

fn declined(Decline { reason, passing }: Decline) -> Ending {
    refused(if passing { Cause::Failed } else { Cause::Final }, tidy(&reason))
}

impl<'a> Caller<'a> {
    pub(super) fn new(steward: &'a mut Steward) -> Self {
        Self {
            means: steward.means.clone(),
            course: Course::new(steward.means.take_home()),
            prober: Prober::new(steward),
            peer_has_two_ports: true,
            is_away: false,
            is_returning: false,
            is_reported: false,
            steward,
        }
    }

    pub(super) async fn make_offers(mut self) -> Result<(), ChannelError> {
        let means = self.means.clone();
        let config = means.node.config();
        if config.rdma.is_client() && !config.shared_memory {
            return Ok(());
        }
        loop {
            let version = means.orders_version();
            let ending = self.offer().await?;
            (self.steward.observer)(Transport::Tcp, &ending.reason);
            self.report(&ending);
            let paths = means.port_count() << u8::from(self.peer_has_two_ports);
            let (first, longest) = (config.rdma.retry_after(), means.rules.hold_down_max);
            let heard = match self.course.next(ending.cause, ending.carried, paths, first, longest)
            {
                Next::Never => return Ok(()),
                Next::Now => continue,
                Next::OnNewOrders => self.steward.hear_unless_orders_change(version).await?,
                Next::After(pause) => {
                    // Links that failed together do not all try again at once.
                    let pause = pause + pause / 64 * u32::from(random().to_le_bytes()[0] % 32);
                    let news = self.steward.hear_unless_orders_change(means.orders_version());
                    timeout(pause.min(longest), news).await.unwrap_or(Ok(None))?
                }
            };
            if heard.is_some_and(|control| control != Control::Invite(())) {
                return Err(out_of_turn());
            }
            self.is_returning = true;
        }
    }

    fn report(&mut self, Ending { cause, reason, carried }: &Ending) {
        let is_news = carried.is_some() || self.means.node.config().rdma.is_expected();
        let kind = match cause {
            Cause::Final | Cause::Homing => return,
            Cause::Redrawn => "link-redrawn",
            _ if !is_news || std::mem::replace(&mut self.is_reported, true) => return,
            _ => "link-to-tcp",
        };
        record(self.steward, kind, reason);
    }

    /// Offers a fast path, and uses it until it ends. Returns early if the offer fails.
    async fn offer(&mut self) -> Result<Ending, ChannelError> {
        let (config, [own_port, their_port]) = (self.means.node.config(), self.course.ports());
        let end = self.means.open_end(own_port).map_err(|excuse| match excuse {
            Excuse::Barred(reason) => refused(Cause::Held, reason),
            Excuse::Declined(decline) => declined(decline),
        });
        // If RDMA is meant to work, shared memory must not hide its failure.
        let shares = config.shared_memory && !config.rdma.is_expected();
        let rendezvous = shares.then(shm::Rendezvous::open).and_then(Result::ok);
        let offer = Offer {
            rdma: end.as_ref().ok().map(End::card),
            rendezvous: rendezvous.as_ref().map(shm::Rendezvous::token),
            excuse: end.as_ref().err().map(|excuse| excuse.reason.clone()).unwrap_or_default(),
            second_port: their_port == 1,
        };
        self.steward.say(Control::Offer(offer)).await?;
        let mut answer = self.steward.hear().await?;
        // An invitation may have crossed the offer.
        if answer == Control::Invite(()) {
            answer = self.steward.hear().await?;
        }
        let route = match (answer, end, rendezvous) {
            (Control::Hold(reason), ..) => return Ok(refused(Cause::Held, tidy(&reason))),
            (Control::Decline(_), Err(excuse), _) => return Ok(excuse),
            (Control::Decline(decline), ..) => return Ok(declined(decline)),
            (Control::Accept(Accept { rdma: Some(card), two_ports, second_port }), Ok(end), _) => {
                // Either end may have had to use another port than was asked for.
                let home = self.course.home;
                self.is_away = end.port != home % self.means.port_count()
                    || (two_ports && usize::from(second_port) != home);
                self.peer_has_two_ports = two_ports;
                end.connect(&card, self.steward).await.map_err(|decline| decline.reason)
            }
            (Control::Accept(Accept { rdma: None, .. }), _, Some(rendezvous)) => {
                rendezvous.receive().map(Route::shared_memory)
            }
            _ => return Err(out_of_turn()),
        };
        match route {
            Ok(route) => self.use_lane(route).await,
            Err(reason) => {
                let abandon = Abandon { reason: reason.clone(), ..Abandon::default() };
                self.steward.say(Control::Abandon(abandon)).await?;
                self.steward.hear_abandon().await.map(|_| refused(Cause::Failed, reason))
            }
        }
    }

    async fn use_lane(&mut self, route: Route) -> Result<Ending, ChannelError> {
        let Self { steward, means, is_away, prober, is_returning, is_reported, .. } = self;
        let (transport, mut tour) = (route.lane.transport, Tour::begin(steward, route));
        let lead = async {
            if transport == Transport::Rdma {
                prober.admit(&mut tour, *is_returning).await?;
            }
            tour.switch().await?;
            *is_returning = false;
            if std::mem::take(is_reported) {
                record(tour.steward, "link-restored", &format!("it is on {transport} again"));
            }
            if transport != Transport::Rdma {
                return tour.wait(pending::<Infallible>()).await;
            }
            let stay = means.rules.hold_down_max * HOMING_HOLD_DOWNS;
            prober.keep_watch(&mut tour, is_away.then(|| now() + stay)).await
        };
        let Err::<_, Stop>(stop) = lead.await;
        tour.end(stop).await
    }
}

fn record(steward: &Steward, kind: &str, reason: &str) {
    METRICS.switches.with_label_values(&[kind]).inc();
    steward.means.node.journal().record(kind, [steward.vitals.peer.clone()], reason);
}
