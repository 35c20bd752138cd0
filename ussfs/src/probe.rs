//! Deciding from a disk's first and last bytes whether it may be mounted or formatted.

use cairn_protocol::{ClusterId, DiskId};

use crate::MountFailure;
use crate::page::PAGE_MAGIC;
use crate::superblock::{COPIES_AT, Decoded, RESERVED_BYTES, Superblock};

/// A blank disk has this many zeros at each end.
pub(crate) const BLANK_BYTES: usize = 1 << 20;

/// Signatures serve only to name the contents in an error: any disk that is not blank is refused.
const SIGNATURES: &[(usize, &[u8], &str)] = &[
    (0, b"LUKS\xba\xbe", "a LUKS encrypted volume"),
    (0, b"XFSB", "an XFS file system"),
    (0, b"QFI\xfb", "a qcow2 image"),
    (0, b"hsqs", "a SquashFS file system"),
    (0, b"bluestore block device", "a Ceph BlueStore device"),
    (3, b"NTFS    ", "an NTFS file system"),
    (3, b"EXFAT   ", "an exFAT file system"),
    (54, b"FAT1", "a FAT file system"),
    (82, b"FAT32   ", "a FAT file system"),
    (512, b"LABELONE", "an LVM physical volume"),
    (512, b"EFI PART", "a GPT partition table"),
    (4096, b"EFI PART", "a GPT partition table"),
    (0, b"\xfc\x4e\x2b\xa9", "a Linux RAID member"),
    (4096, b"\xfc\x4e\x2b\xa9", "a Linux RAID member"),
    (4086, b"SWAPSPACE2", "swap space"),
    (1024, b"\x10\x20\xf5\xf2", "an F2FS file system"),
    (32_769, b"CD001", "an ISO 9660 file system"),
    (65_600, b"_BHRfS_M", "a Btrfs file system"),
    (1080, b"\x53\xef", "an ext2, ext3 or ext4 file system"),
    (510, b"\x55\xaa", "an MBR partition table"),
];

/// How much of a disk's start [`DiskIdentity::of`] needs.
pub const IDENTITY_BYTES: usize = RESERVED_BYTES;

/// What the start of a disk says about it. Only a mount tells whether it can be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskIdentity {
    Ussfs {
        cluster: ClusterId,
        disk: DiskId,
    },
    /// A USSFS that is damaged, or of a later version.
    Unreadable,
    /// A file system, a partition table or the like.
    Occupied(&'static str),
    Zeros,
    Unknown,
}

impl DiskIdentity {
    pub fn of(start: &[u8; IDENTITY_BYTES]) -> Self {
        match identify(start) {
            Ok(Some(Superblock { cluster, disk, .. })) => Self::Ussfs { cluster, disk },
            Ok(None) if start.iter().all(|&byte| byte == 0) => Self::Zeros,
            Ok(None) => Self::Unknown,
            Err(MountFailure::Occupied(what)) => Self::Occupied(what),
            Err(_) => Self::Unreadable,
        }
    }
}

/// The disk's own superblock, if it has one. `reserved` is its first [`RESERVED_BYTES`].
pub(crate) fn identify(reserved: &[u8]) -> Result<Option<Superblock>, MountFailure> {
    let copies = COPIES_AT.map(|at| Superblock::decode(&reserved[at..]));
    // Making a file system on one of our disks can leave the second superblock intact.
    if copies[0] == Decoded::Other
        && let Some((.., name)) =
            SIGNATURES.iter().find(|(at, magic, _)| reserved[*at..].starts_with(magic))
    {
        return Err(MountFailure::Occupied(name));
    }
    let found = match copies {
        [Decoded::Version(version), _] | [_, Decoded::Version(version)] => {
            return Err(MountFailure::UnknownVersion(version));
        }
        // A crash interrupted a cluster's adoption of the disk.
        [Decoded::Intact(taken), Decoded::Intact(free)]
        | [Decoded::Intact(free), Decoded::Intact(taken)]
            if free.disk == taken.disk
                && free.cluster == ClusterId::NONE
                && taken.cluster != ClusterId::NONE =>
        {
            taken
        }
        [Decoded::Intact(a), Decoded::Intact(b)] if (a.cluster, a.disk) != (b.cluster, b.disk) => {
            return Err(MountFailure::Damaged("its superblocks name different disks"));
        }
        [Decoded::Intact(a), Decoded::Intact(b)] if a.ready == 0 => b,
        [Decoded::Intact(found), _] | [_, Decoded::Intact(found)] => found,
        [Decoded::Broken(Some(version)), _] => return Err(MountFailure::UnknownVersion(version)),
        [Decoded::Broken(_), _] | [_, Decoded::Broken(_)] => return Err(NO_SUPERBLOCK),
        [Decoded::Other, Decoded::Other] => return Ok(None),
    };
    Ok(Some(found))
}

/// Passes a disk without a superblock only if both of its ends are zeros.
pub(crate) fn require_blank(head: &[u8], tail: &[u8]) -> Result<(), MountFailure> {
    if head.iter().chain(tail).fold(0, |bits, byte| bits | byte) == 0 {
        Ok(())
    } else if head[RESERVED_BYTES..].chunks(4096).any(|page| page[4..].starts_with(&PAGE_MAGIC)) {
        Err(NO_SUPERBLOCK)
    } else {
        Err(MountFailure::Occupied("unknown data"))
    }
}

const NO_SUPERBLOCK: MountFailure = MountFailure::Damaged("neither superblock is intact");
