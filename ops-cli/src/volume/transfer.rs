//! `cairn volume export` and `import`.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use cairn_admin::Admin;
use cairn_admin::transfer::{
    Export, ExportFormat, Exported, Import, ImportFormat, Imported, Input, OutputFile,
};
use serde_json::json;

use super::{layout::LayoutOptions, report, uri};
use crate::console::{Console, note};
use crate::{parse, progress::ProgressLine, render::size};

/// The arguments of `cairn volume export`.
#[derive(Debug, clap::Args)]
pub struct ExportOptions {
    /// A volume, or NAME@SNAPSHOT
    #[arg(value_parser = parse::volume_or_snapshot)]
    source: String,
    /// The file to write, or - for standard output
    file: PathBuf,
    /// Write a backup stream of the whole snapshot, which starts a chain of backups
    #[arg(long, conflicts_with = "since")]
    stream: bool,
    /// Write a backup stream of what differs from this snapshot of the same volume
    #[arg(long, value_name = "SNAPSHOT")]
    since: Option<String>,
    /// Overwrite the file if it exists
    #[arg(long)]
    force: bool,
}

/// The arguments of `cairn volume import`.
#[derive(Debug, clap::Args)]
pub struct ImportOptions {
    /// A raw image or a backup stream, or - for standard input
    file: PathBuf,
    /// The volume to create or, for an incremental stream, to bring up to date
    #[arg(value_parser = parse::volume_name)]
    name: String,
    /// Treat the file as a raw image, even if it looks like a container or an archive
    #[arg(long, conflicts_with = "stream")]
    raw: bool,
    /// Refuse the file unless it is a backup stream
    #[arg(long)]
    stream: bool,
    /// The exact size of a raw image that comes through a pipe
    #[arg(long, value_parser = cairn_config::parse_size)]
    size: Option<u64>,
    #[command(flatten)]
    layout: LayoutOptions,
}

pub(super) fn export(options: ExportOptions, admin: &Admin, console: Console) -> Result<()> {
    let ExportOptions { source, file, stream, since, force } = options;
    let whole = if stream { ExportFormat::Stream } else { ExportFormat::Raw };
    let format = since.as_deref().map_or(whole, ExportFormat::Since);
    let export = Export::new(admin, &source, format)?;
    let output = open_output(&file, force)
        .map_err(|error| uri::of(&file).map_or(error, |uri| anyhow!(uri.export_advice(&source))))
        .with_context(|| format!("cannot export to {file:?}"))?;
    let Exported { size_bytes, data_bytes, base } = output
        .output()
        .and_then(|output| export.run(admin, output, &ProgressLine::default()))
        .with_context(|| format!("cannot export {source} to {file:?}"))?;
    // A report on standard output must not end up in the export.
    let identity = |fd| rustix::fs::fstat(fd).ok().map(|stat| (stat.st_dev, stat.st_ino));
    let is_stdout = identity(output.file().as_fd()) == identity(io::stdout().as_fd());
    output.commit().with_context(|| format!("cannot complete {file:?}"))?;

    let text = format!("Exported {source}: {} of data in {}.", size(data_bytes), size(size_bytes));
    if is_stdout {
        note(&text);
        return Ok(());
    }
    let json = json!({
        "source": source,
        "format": if format == ExportFormat::Raw { "raw" } else { "stream" },
        "since": base,
        "size_bytes": size_bytes,
        "data_bytes": data_bytes,
    });
    console.report(json, text)
}

fn open_output(path: &Path, overwrite: bool) -> Result<OutputFile> {
    if path != "-" {
        return Ok(OutputFile::open(path, overwrite)?);
    }
    ensure!(!io::stdout().is_terminal(), "standard output is a terminal; redirect it");
    Ok(File::from(io::stdout().as_fd().try_clone_to_owned()?).into())
}

pub(super) fn import(options: ImportOptions, admin: &Admin, console: Console) -> Result<()> {
    let ImportOptions { file, name, raw, stream, size: size_bytes, layout } = options;
    let format = raw.then_some(ImportFormat::Raw).or(stream.then_some(ImportFormat::Stream));
    let import = Import { name: name.clone(), format, size_bytes, layout: layout.into() };
    let Imported { data_bytes, snapshot } = open_input(&file, &name)
        .and_then(|input| Ok(import.run(admin, input, &ProgressLine::default())?))
        .with_context(|| format!("cannot import {file:?} into {name}"))?;
    let volume = admin.volume(&name)?;
    let mut json = report::to_json(&volume);
    (json["data_bytes"], json["snapshot"]) = (json!(data_bytes), json!(snapshot));
    let target = snapshot.map_or(name.clone(), |snapshot| format!("{name}@{snapshot}"));
    let (data, all) = (size(data_bytes), size(volume.size_bytes));
    console.report(json, format!("Imported {target}: {data} of data in {all}."))
}

fn open_input(path: &Path, name: &str) -> Result<Input> {
    if path.as_os_str() == "-" {
        ensure!(!io::stdin().is_terminal(), "standard input is a terminal; redirect it");
        return Ok(Input::Pipe(Box::new(io::stdin())));
    }
    let file = File::open(path).map_err(|error| {
        uri::of(path).map_or(error.into(), |uri| anyhow!(uri.import_advice(name)))
    })?;
    let kind = file.metadata()?.file_type();
    let is_seekable = kind.is_file() || kind.is_block_device();
    Ok(if is_seekable { Input::Seekable(file) } else { Input::Pipe(Box::new(file)) })
}
