fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=proto");
    println!("cargo:rerun-if-changed=../../protocol/proto");
    let files = protox::compile(
        ["cairn.proto", "discovery.proto", "relay.proto"],
        ["proto", "../../protocol/proto"],
    )?;
    tonic_prost_build::configure()
        .build_server(false)
        .build_transport(false)
        .extern_path(".cairn.v1", "::cairn_protocol::pb")
        .compile_fds(files)?;
    Ok(())
}
