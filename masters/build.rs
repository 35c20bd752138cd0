fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=proto");
    println!("cargo:rerun-if-changed=client/proto");
    println!("cargo:rerun-if-changed=../protocol/proto");
    let files = protox::compile(
        ["cairn.proto", "raft.proto", "relay.proto"],
        ["proto", "client/proto", "../protocol/proto"],
    )?;
    tonic_prost_build::configure()
        .extern_path(".cairn.v1", "::cairn_protocol::pb")
        .extern_path(".cairn.raft.v1.ProbeReply", "::cairn_masters_client::proto::ProbeReply")
        .extern_path(".cairn.raft.v1.TunnelPiece", "::cairn_masters_client::proto::TunnelPiece")
        // openraft asks for these bounds on an entry's data.
        .type_attribute(".cairn.raft.v1.Batch", "#[derive(serde::Serialize, serde::Deserialize)]")
        .compile_fds(files)?;
    Ok(())
}
