//! The callee's side of a connection: it accepts, declines or holds the caller's offers.

use std::convert::Infallible;
use std::future::pending;

use super::context::{ConnectedPath, OfferResult};
use super::decisions::TcpCause;
use super::manager::{TransportManager, out_of_turn};
use super::session::FastPathSession;
use crate::channel::control::{Accept, Control, Decline, Offer, sanitize};
use crate::channel::{ChannelError, Side};
use crate::rdma::CLIENT_REASON;
use crate::{OPERATOR_REASON, Transport, shm};

/// Answers one offer after another, for as long as the connection lasts.
pub(super) async fn answer_offers(manager: &mut TransportManager) -> Result<(), ChannelError> {
    // After a `Hold`, the version of the policy that caused it.
    let (context, mut held_by) = (manager.context.clone(), None);
    loop {
        let control = match held_by.take() {
            None => Some(manager.receive().await?),
            Some(version) => manager.receive_or_new_policy(version).await?,
        };
        let offer = match control {
            Some(Control::Offer(offer)) => offer,
            Some(_) => return Err(out_of_turn()),
            None => {
                manager.send(Control::Invite(())).await?;
                continue;
            }
        };
        let mut version = context.policy_version();
        while context.node.policy.awaits_rules() {
            context.until_policy_changes(version).await;
            version = context.policy_version();
        }
        let reason = match try_accept(manager, &offer).await {
            Ok((connected, accept)) => {
                let mut session = FastPathSession::begin(manager, connected);
                session.manager.send(Control::Accept(accept)).await?;
                let Err(stop) = session.wait(pending::<Infallible>()).await;
                session.end(stop).await?.reason
            }
            Err(OfferResult { cause: TcpCause::Disabled, reason, .. }) => {
                held_by = Some(version);
                manager.send(Control::Hold(reason.clone())).await?;
                reason
            }
            Err(OfferResult { cause, reason, .. }) => {
                let decline =
                    Decline { reason: reason.clone(), transient: cause == TcpCause::Failed };
                manager.send(Control::Decline(decline)).await?;
                reason
            }
        };
        (manager.observer)(Transport::Tcp, &reason);
    }
}

async fn try_accept(
    manager: &TransportManager,
    offer: &Offer,
) -> Result<(ConnectedPath, Accept), OfferResult> {
    let (context, stream) = (&manager.context, &manager.shared.stream);
    if manager.is_kept_on_tcp() {
        return Err(OfferResult::refused(TcpCause::Disabled, OPERATOR_REASON.into()));
    }
    let Some(qp_info) = &offer.rdma else {
        let token = offer.rendezvous.filter(|_| context.node.config.shared_memory);
        let fast_path = token.and_then(|token| shm::provide(token).ok());
        let fast_path =
            fast_path.ok_or_else(|| Decline::permanent(sanitize(&offer.no_rdma_reason)))?;
        return Ok((ConnectedPath::shared_memory(fast_path), Accept::default()));
    };
    if !stream.peer_is_node {
        return Err(Decline::permanent(CLIENT_REASON).into());
    }
    context.node.config.rdma.check_podset(qp_info)?;
    let locate =
        |own: OfferResult| OfferResult { reason: manager.with_location(&own.reason), ..own };
    let qp = context.create_qp(offer.second_port.into()).await.map_err(locate)?;
    let (two_ports, second_port) = (context.port_count() > 1, qp.port == 1);
    let accept = Accept { rdma: Some(qp.qp_info()), two_ports, second_port };
    Ok((qp.connect(qp_info, Side::Callee, stream.keys.as_ref()).await?, accept))
}
