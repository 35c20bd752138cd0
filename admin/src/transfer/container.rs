//! Recognising files that people mistake for raw images. No guest could boot from their bytes.

use std::io::{self, Read};

/// How much of a file's start is looked at.
pub(super) const HEAD_BYTES: usize = 4096;
/// How much of a file's end is looked at.
pub(super) const TAIL_BYTES: usize = 512;

/// What a file is, and how to get a raw image out of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Container {
    #[error("it is a {0} image; convert it with `qemu-img convert -O raw`{RAW}")]
    Image(&'static str),
    #[error("it is compressed; unpack it with `{0} -d`{RAW}")]
    Compressed(&'static str),
    #[error("it is an archive ({0}); extract the disk from it{RAW}")]
    Archive(&'static str),
    #[error("it is {0}; restore it with that program and import the disk that results{RAW}")]
    Dump(&'static str),
    #[error("it is {0} and holds no disk; import the image itself{RAW}")]
    Other(&'static str),
}

const RAW: &str = ", or add --raw to import its bytes as they are";

use Container::{Archive, Compressed, Dump, Image, Other};

/// By offset and magic number. LUKS and SquashFS are left out, since real disks begin with them.
const MAGIC: &[(usize, &[u8], Container)] = &[
    (0, b"QFI\xfb\0\0\0\x01", Image("qcow")),
    (0, b"QFI\xfb", Image("qcow2")),
    (0, b"QED\0", Image("QED")),
    (64, b"\x7f\x10\xda\xbe", Image("VDI")),
    (0, b"conectix", Image("VHD")),
    (0, b"vhdxfile", Image("VHDX")),
    (0, b"KDMV", Image("VMDK")),
    (0, b"COWD", Image("VMDK")),
    (0, b"\xbe\xba\xfe\xca\0\0\0\0", Image("VMDK")),
    (0, b"WithoutFreeSpace", Image("Parallels")),
    (0, b"WithouFreSpacExt", Image("Parallels")),
    (0, b"Bochs Virtual HD Image", Image("Bochs")),
    (0, b"#!/bin/sh\n#V2.0 Format", Image("cloop")),
    (0, b"\x1f\x8b\x08", Compressed("gzip")),
    (0, b"\x1f\x9d\x90", Compressed("gzip")),
    (0, b"\xfd7zXZ\0", Compressed("xz")),
    (0, b"\x5d\0\0", Compressed("lzma")),
    (0, b"\x28\xb5\x2f\xfd", Compressed("zstd")),
    // The skippable frame that pzstd begins with.
    (0, b"\x50\x2a\x4d\x18", Compressed("zstd")),
    (4, b"1AY&SY", Compressed("bzip2")),
    (0, b"BZh9", Compressed("bzip2")),
    (0, b"\x04\x22\x4d\x18", Compressed("lz4")),
    (0, b"\x02\x21\x4c\x18", Compressed("lz4")),
    (0, b"\x89LZO\0", Compressed("lzop")),
    (0, b"LZIP", Compressed("lzip")),
    (0, b"PK\x03\x04", Archive("zip")),
    (0, b"PK\x07\x08", Archive("zip")),
    (0, b"7z\xbc\xaf\x27\x1c", Archive("7z")),
    (0, b"Rar!\x1a\x07", Archive("RAR")),
    (0, b"07070", Archive("cpio")),
    (0, b"!<arch>\n", Archive("ar or deb")),
    (0, b"\xed\xab\xee\xdb", Archive("RPM")),
    (0, b"MSCF\0\0\0\0", Archive("CAB")),
    (0, b"MSWIM\0\0\0", Archive("WIM")),
    (0, b"xar!", Archive("xar")),
    (0, b"rbd diff v", Dump("the output of `rbd export-diff`")),
    (0, b"rbd image v", Dump("the output of `rbd export --export-format 2`")),
    (0, b"VMA\0", Dump("a VMA backup of Proxmox")),
    (8, b"\xac\xcb\xba\xf5\x02\0\0\0", Dump("the output of `zfs send`")),
    (0, b"btrfs-stream\0", Dump("the output of `btrfs send`")),
    (0, b"xFSdump0", Dump("the output of xfsdump")),
    (0, b"partclone-image", Dump("an image of Partclone")),
    (0, b"\0ntfsclone-image", Dump("an image of ntfsclone")),
    (0, b"\x3a\xff\x26\xed", Dump("a sparse image of Android's img2simg")),
    (0, b"EVF\x09\x0d\x0a\xff\0", Dump("an EWF image of EnCase")),
    (0, b"age-encryption.org/", Dump("a file that age encrypted")),
    (0, b"Salted__", Dump("a file that OpenSSL encrypted")),
    (0, b"LibvirtQemudSave", Other("a guest's saved memory")),
    (0, b"QEVM\0\0\0", Other("a guest's saved memory")),
    (0, b"CAIRNBAK", Other("a backup of the masters")),
];

/// What a file that begins with `head` is, unless it may be a raw image.
pub(super) fn of_head(head: &[u8]) -> Option<Container> {
    let has = |at: usize, magic| head.get(at..).is_some_and(|rest: &[u8]| rest.starts_with(magic));
    if is_tar(head) {
        return Some(Archive("tar or OVA"));
    }
    if is_binary_cpio(head) {
        return Some(Archive("cpio"));
    }
    MAGIC.iter().find(|(at, magic, _)| has(*at, *magic)).map(|it| it.2).or_else(|| of_text(head))
}

/// Like [`of_head`], for the formats that have only a footer.
pub(super) fn of_tail(tail: &[u8]) -> Option<Container> {
    let footers: [(&[u8], _); 2] = [(b"conectix", Image("VHD")), (b"koly\0\0\0\x04", Image("DMG"))];
    footers.into_iter().find(|(magic, _)| tail.starts_with(magic)).map(|it| it.1)
}

/// The oldest tar format has no magic number, but every format has the header's checksum, in octal.
fn is_tar(head: &[u8]) -> bool {
    let Some(header) = head.get(..512) else { return false };
    let stored = String::from_utf8_lossy(&header[148..156]);
    let summed = header[..148].iter().chain(&[b' '; 8]).chain(&header[156..]);
    u32::from_str_radix(stored.trim_matches(['\0', ' ']), 8)
        == Ok(summed.map(|&byte| u32::from(byte)).sum())
}

/// Binary cpio's magic number has only two bytes, so also check that the first name ends where the
/// header says.
fn is_binary_cpio(head: &[u8]) -> bool {
    let Some((header @ [0xc7, 0x71, ..], rest)) = head.split_first_chunk::<26>() else {
        return false;
    };
    let name_bytes = usize::from(u16::from_le_bytes([header[20], header[21]]));
    rest.iter().position(|&byte| byte == 0).is_some_and(|end| end + 1 == name_bytes)
}

/// VMDK descriptors are edited by hand, so compare only visible ASCII, ignoring case and spacing.
fn of_text(head: &[u8]) -> Option<Container> {
    let visible = head.iter().take(1024).filter(|byte| byte.is_ascii_graphic());
    let text: String = visible.map(|byte| char::from(byte.to_ascii_lowercase())).collect();
    if text.starts_with("#diskdescriptorfile") || text.contains("createtype=\"") {
        return Some(Image("VMDK"));
    }
    let is_markup = ["<?xml", "<!doctype", "<html"].iter().any(|start| text.starts_with(start));
    is_markup.then_some(Other("an XML or HTML document"))
}

/// Wraps a pipe, and fails at the end of input if the last bytes are a container's footer.
pub(super) struct FooterCheck<R> {
    pipe: R,
    tail: Vec<u8>,
}

impl<R> FooterCheck<R> {
    pub(super) fn new(pipe: R) -> Self {
        Self { pipe, tail: Vec::new() }
    }
}

impl<R: Read> Read for FooterCheck<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.pipe.read(buffer)?;
        self.tail.extend(&buffer[count.saturating_sub(TAIL_BYTES)..count]);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
        match of_tail(&self.tail) {
            Some(container) if count == 0 && !buffer.is_empty() => Err(io::Error::other(container)),
            _ => Ok(count),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_descriptor_is_known_however_it_was_saved() {
        let plain = "# Disk DescriptorFile\nversion=1\ncreateType=\"vmfs\"\n";
        let wide: Vec<_> =
            format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let bare = b"version = 1\r\nCREATETYPE = \"vmfs\"\r\n";
        for text in [plain.as_bytes(), &wide, bare] {
            assert_eq!(of_head(text), Some(Image("VMDK")));
        }
    }

    #[test]
    fn blank_and_encrypted_disks_are_no_containers() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut head = [0; HEAD_BYTES];
        for _ in 0..500 {
            assert_eq!((of_head(&head), of_tail(&head)), (None, None));
            rng.fill(&mut head);
        }
    }
}
