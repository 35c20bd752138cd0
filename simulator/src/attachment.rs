//! Who has a volume attached, the ways in which that changes, and the check of the one-writer rule.

use std::{
    cell::{Cell, RefCell},
    fmt::Debug,
    rc::Rc,
    time::Duration,
};

use cairn_client::Error;
use cairn_protocol::{
    control::{Call, Code},
    pb,
};
use cairn_reactor::{sleep, timeout};
use fastrand::Rng;

use crate::{
    holder::{self, Holder, HolderState},
    model::History,
    operator::{Operator, RETRY_PAUSE, retry, token},
    plan::{millis, pick},
    stats::Activity,
    world::{Violation, World, new_rng},
};

const DETACH_TIMEOUT: Duration = Duration::from_secs(30);

/// One volume's present and former holders.
pub struct Attachment {
    operator: Operator,
    name: String,
    /// The model that the next holder gets.
    pub history: Rc<RefCell<History>>,
    gateway: usize,
    pub holder: Option<Rc<Holder>>,
    /// The gateway that still has the attachment, even if its process has died.
    held_by: Option<usize>,
    /// A forced detach went unanswered, and may yet end any attachment.
    has_stray_detach: bool,
    /// Former holders that keep trying.
    pub deposed: Vec<Rc<Holder>>,
}

impl Attachment {
    pub fn new(operator: &Operator, name: &str, history: History) -> Self {
        Self {
            operator: operator.clone(),
            name: name.to_owned(),
            history: Rc::new(RefCell::new(history)),
            gateway: new_rng().usize(..2),
            holder: None,
            held_by: None,
            has_stray_detach: false,
            deposed: Vec::new(),
        }
    }

    fn world(&self) -> &World {
        self.operator.world()
    }

    fn record(&self, activity: Activity) {
        self.world().record(&self.name, activity);
    }

    fn depose_holder(&mut self) {
        if let Some(holder) = self.holder.take() {
            holder.state.set(HolderState::Deposed);
            self.deposed.push(holder);
        }
    }

    fn fence(&self) {
        self.deposed.iter().for_each(|holder| holder.state.set(HolderState::Fenced));
        self.history.borrow_mut().fence(self.world().tick());
    }

    pub async fn attach(&mut self) -> Result<Rc<Holder>, Violation> {
        self.depose_holder();
        loop {
            let over_nbd = self.world().plan.uses_nbd && new_rng().u8(..4) > 0;
            if let Some(holder) = self.start_holder(over_nbd).await? {
                self.held_by.take_if(|held_by| *held_by == self.gateway);
                self.check_was_free()?;
                self.adopt(&holder);
                return Ok(holder);
            }
            if !(over_nbd && self.readmit().await?) {
                self.force_detach().await?;
            }
        }
    }

    async fn start_holder(&self, over_nbd: bool) -> Result<Option<Rc<Holder>>, Violation> {
        let Self { operator, gateway, name, history, .. } = self;
        Holder::attach(&operator.cluster, *gateway, name, over_nbd, history).await
    }

    /// Records that `holder` has the attachment, so that no earlier one can change anything.
    fn adopt(&mut self, holder: &Rc<Holder>) {
        self.held_by = Some(self.gateway);
        self.fence();
        tracing::info!(self.name, self.gateway, "attached");
        if holder.socket.is_some() {
            self.world().count(Activity::NbdAttach);
        }
        self.holder = Some(holder.clone());
    }

    /// Does what `cairn volume readmit` does. Returns false if no client is stale.
    async fn readmit(&self) -> Result<bool, Violation> {
        let pb::VolumeInfo { id: volume, users: mut remove, .. } =
            self.operator.volume(&self.name).await?;
        remove.retain(|user| user.stale);
        if remove.is_empty() {
            return Ok(false);
        }
        self.operator.require(pb::UpdateUsers { volume, remove, ..Default::default() }).await?;
        self.record(Activity::NbdReadmit);
        Ok(true)
    }

    /// Only a forced detach may take a volume from its holder, however long the holder is silent.
    fn check_was_free(&self) -> Result<(), Violation> {
        let Some(gateway) = self.held_by.filter(|_| !self.has_stray_detach) else { return Ok(()) };
        Err(Violation::Data(format!("{}: taken from gateway {gateway} without force", self.name)))
    }

    async fn force_detach(&mut self) -> Result<(), Violation> {
        self.depose_holder();
        let Operator { client, fabric, .. } = &self.operator;
        let attempts = Cell::new(0);
        // Time out, as the CLI does. Masters that were lost before they reached any disk may have
        // forgotten the detach's first step.
        let attempt = async || {
            attempts.update(|count| count + 1);
            let detached = timeout(DETACH_TIMEOUT, client.force_detach(fabric, &self.name)).await;
            detached.unwrap_or_else(|_| Err(Error::MastersUnreachable("timed out".into())))
        };
        retry("force_detach", attempt).await?;
        self.has_stray_detach |= attempts.get() > 1;
        self.held_by = None;
        self.fence();
        self.record(Activity::ForcedDetach);
        Ok(())
    }

    /// The next holder has the same name, so it can attach without force if no other is running.
    pub fn crash_gateway(&mut self) {
        self.holder.take().inspect(|holder| holder.process.kill());
        self.record(Activity::GatewayCrash);
    }

    pub fn stop_previous_gateways(&mut self) {
        let holder = self.holder.take_if(|holder| holder.is_previous);
        let deposed = self.deposed.extract_if(.., |holder| holder.is_previous);
        deposed.chain(holder).for_each(|holder| holder.process.kill());
    }

    pub fn move_to_other_gateway(&mut self, rng: &mut Rng) {
        if let Some(holder) = self.holder.as_ref().filter(|_| rng.bool()) {
            // Some pauses are long enough for the masters to mark the holder as down.
            let longest_ms = pick(rng, &[1000, 1000, 8000]);
            holder.pause(millis(rng, 1..longest_ms));
        }
        self.depose_holder();
        self.gateway ^= 1;
    }

    /// Makes a call that needs the volume detached. It forces a detach, and does not wait for the
    /// holder.
    pub async fn call_detached(
        &mut self,
        call: impl Call + Clone + Debug,
    ) -> Result<(), Violation> {
        self.depose_holder();
        loop {
            match self.operator.ask(call.clone()).await {
                Ok(_) => return self.check_was_free(),
                Err(error) if error.code() == Some(Code::InUse) => {}
                Err(error) => return Err(Violation::Refusal(format!("{call:?}: {error}"))),
            }
            // A late duplicate of the call may have deleted the volume by now.
            if let Ok(volume) = self.operator.ask(pb::GetVolume { name: self.name.clone() }).await {
                let (volume, token) = (volume.id, token());
                let call = pb::Detach { volume, force: true, token, ..Default::default() };
                drop(self.operator.ask(call).await);
            }
            self.held_by = None;
        }
    }

    /// Does one of the things that NBD clients and their gateways do.
    pub async fn act_over_nbd(&mut self, rng: &mut Rng) -> Result<(), Violation> {
        // A gateway of the previous release may be shut out at any moment, and then never finishes.
        let Some(holder) = self.holder.clone().filter(|it| !it.is_previous) else { return Ok(()) };
        match rng.u8(..8) {
            0..2 => return self.hand_over().await,
            _ if holder.socket.is_none() => {}
            2 => return self.release(&holder).await,
            3 => {
                holder.terminate().await;
                self.holder = None;
                self.record(Activity::GatewayStop);
            }
            _ => self.reconnect(&holder).await,
        }
        Ok(())
    }

    async fn reconnect(&mut self, holder: &Holder) {
        for nth in holder.disconnect(false).await {
            if !holder.reconnect(nth).await {
                // The gateway may have released the volume.
                self.held_by = None;
                return self.crash_gateway();
            }
            self.record(Activity::NbdReconnect);
        }
    }

    /// Closes every connection. The gateway must then detach the volume by itself.
    async fn release(&mut self, holder: &Holder) -> Result<(), Violation> {
        holder.disconnect(true).await;
        self.depose_holder();
        // A late duplicate of an earlier call may attach the volume again.
        let masters = &self.operator.cluster.masters;
        while !self.operator.volume(&self.name).await?.holder.is_empty()
            && !masters.was_unreliable()
        {
            sleep(RETRY_PAUSE).await;
        }
        (self.held_by, self.gateway) = (None, self.gateway ^ 1);
        self.record(Activity::NbdRelease);
        Ok(())
    }

    /// Migrates to the other gateway, which reads while the holder still writes, and takes the
    /// attachment with its first write.
    async fn hand_over(&mut self) -> Result<(), Violation> {
        self.readmit().await?;
        let pb::VolumeInfo { id: volume, attachment, .. } =
            self.operator.volume(&self.name).await?;
        let other = self.gateway ^ 1;
        let successor = holder::name_of(&self.operator.cluster, other, &self.name);
        let call = pb::HandOver { volume, attachment, successor, ..Default::default() };
        // The attachment may have ended meanwhile.
        if self.operator.ask(call).await.is_err() {
            return Ok(());
        }
        self.gateway = other;
        // A forced detach cancels a hand-over that has not happened.
        let Some(next) = self.start_holder(true).await? else {
            return self.force_detach().await;
        };
        let has_read = next.check_all(None).await?;
        self.depose_holder();
        if !(has_read && next.take_over().await?) {
            next.process.kill();
            return self.force_detach().await;
        }
        self.adopt(&next);
        self.record(Activity::NbdHandOver);
        next.start_work();
        Ok(())
    }
}
