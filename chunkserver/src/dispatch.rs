//! Passing each of the fabric's requests to the disk that it names.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use cairn_fabric::{Fabric, Incoming};
use cairn_protocol::DiskId;
use cairn_protocol::wire::{
    Append, Check, Code, Create, Fence, Fetch, Op, Refusal, Repair, RepairFetch, Replica, Scan,
};
use cairn_reactor::spawn;

use crate::read_service::{ReadJob, ReadService};
use crate::requests::{DiskService, Handler};

type Entry = (DiskId, Weak<DiskService>);

/// The disks for which a worker takes requests. The fabric holds this list and each service holds
/// the fabric, so the references are weak.
#[derive(Clone, Default)]
pub(crate) struct ServingDisks {
    mounted: Rc<RefCell<Vec<Entry>>>,
    /// The disks of other workers, of which this one is a reader.
    read: Rc<RefCell<Vec<Weak<ReadService>>>>,
}

/// Lets requests reach a disk until this guard is dropped.
pub(crate) struct ServingGuard<'a>(&'a ServingDisks, Weak<DiskService>);

impl Drop for ServingGuard<'_> {
    fn drop(&mut self) {
        self.0.mounted.borrow_mut().retain(|(_, service)| !service.ptr_eq(&self.1));
    }
}

impl ServingDisks {
    pub fn add(&self, disk: DiskId, service: &Rc<DiskService>) -> ServingGuard<'_> {
        self.mounted.borrow_mut().push((disk, Rc::downgrade(service)));
        ServingGuard(self, Rc::downgrade(service))
    }

    /// Takes reads for another worker's disk, until that worker ends the job.
    pub async fn run_reader(self, ReadJob { handle, link, maps }: ReadJob, fabric: Fabric) {
        let service = ReadService::new(handle, link, fabric);
        let entry = Rc::downgrade(&service);
        self.read.borrow_mut().push(entry.clone());
        service.receive_maps(maps).await;
        self.read.borrow_mut().retain(|other| !other.ptr_eq(&entry));
    }

    pub fn handle(&self, incoming: Incoming) {
        match incoming.op() {
            Op::Append => {
                let head = incoming.parse::<Append>();
                match head.and_then(|head| Ok((self.find(head.replica)?, head))) {
                    Ok((disk, head)) => disk.appender.append(head, incoming),
                    Err(refusal) => incoming.refuse(refusal),
                }
            }
            Op::Fetch => self.fetch(incoming),
            Op::RepairFetch => self.serve::<RepairFetch>(incoming, |it| it.fetch.replica),
            Op::Scan => self.serve::<Scan>(incoming, |it| it.replica),
            Op::Create => self.serve::<Create>(incoming, |it| it.replica),
            Op::Fence => self.serve::<Fence>(incoming, |it| it.replica),
            Op::Repair => self.serve::<Repair>(incoming, |it| it.replica),
            Op::Check => self.serve::<Check>(incoming, |it| it.replica),
            _ => incoming.refuse(Code::Unsupported.into()),
        }
    }

    fn fetch(&self, mut incoming: Incoming) {
        let as_reader = incoming.parse::<Fetch>().ok().and_then(|fetch| {
            let readers = self.read.borrow();
            let mut readers = readers.iter().filter_map(Weak::upgrade);
            let reader = readers.find(|reader| reader.disk() == fetch.replica.disk)?;
            (self.find(fetch.replica).err()?.code == Code::NoSuchDisk).then_some((reader, fetch))
        });
        match as_reader {
            None => self.serve::<Fetch>(incoming, |it| it.replica),
            Some(_) if !incoming.take_body().is_empty() => incoming.refuse(Code::Invalid.into()),
            Some((reader, fetch)) => drop(spawn(reader.answer(fetch, incoming))),
        }
    }

    fn find(&self, replica: Replica) -> Result<Rc<DiskService>, Refusal> {
        if replica.chunk.is_reserved() {
            return Err(Code::Invalid.into());
        }
        let disks = self.mounted.borrow();
        let found = disks.iter().find(|(disk, _)| *disk == replica.disk);
        found.and_then(|(_, service)| service.upgrade()).ok_or(Code::NoSuchDisk.into())
    }

    fn serve<R: Handler>(&self, mut incoming: Incoming, replica_of: fn(&R) -> Replica) {
        let body = incoming.take_body();
        let admitted = incoming.parse::<R>().and_then(|request| {
            if body.len() > R::BODY_MAX_BYTES {
                return Err(Code::Invalid.into());
            }
            let disk = self.find(replica_of(&request))?;
            Ok((request, request.admit(&disk)?, disk))
        });
        let (request, permit, disk) = match admitted {
            Ok(admitted) => admitted,
            Err(refusal) => return incoming.refuse(refusal),
        };
        let mut task = Box::pin(async move {
            match request.answer(&disk, body).await {
                Ok((head, body)) if request.gathers() => incoming.reply_units(&head, body),
                Ok((head, body)) => incoming.reply(&head, body),
                Err(refusal) => incoming.refuse(refusal),
            }
            drop(permit);
        });
        // Poll the task once now, so that requests take effect in the order of their arrival: an
        // append may follow right behind the creation of its chunk.
        if futures_util::FutureExt::now_or_never(&mut task).is_none() {
            spawn(task);
        }
    }
}
