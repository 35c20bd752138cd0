//! Tests of issuing, verifying and reloading credentials.

use std::path::Path;

use rustls::pki_types::{CertificateDer, pem::PemObject};

use crate::{verifier::Verifier, *};

fn issue(authority: &Authority, root: &Path, principal: Principal) -> Guard {
    let path = root.join(&principal.name);
    let hosts = vec!["localhost".to_owned()];
    authority.issue(&CredentialSpec { hosts, ..CredentialSpec::new(principal) }, &path).unwrap();
    Guard::load(&path).unwrap()
}

/// Returns the caller's session, or the first error of either end.
fn shake_hands(
    caller: &Guard,
    callee: &Guard,
    services: [TlsService; 2],
) -> Result<TlsSession, String> {
    let mut client = TlsSession::connect(caller, services[0]).unwrap();
    let mut server = TlsSession::accept(callee, services[1]).unwrap();
    while server.is_handshaking() {
        server
            .receive_record(&client.take_output(), &mut Vec::new())
            .map_err(|error| explain_tls_error(&error))?;
        client
            .receive_record(&server.take_output(), &mut Vec::new())
            .map_err(|error| explain_tls_error(&error))?;
    }
    assert_eq!(Some(server.peer()), caller.principal());
    Ok(client)
}

#[test]
fn a_renewal_keeps_the_authorities_that_were_added_and_can_keep_the_hosts() {
    let root = tempfile::tempdir().unwrap();
    let [old, new] =
        ["old", "new"].map(|it| Authority::create(&root.path().join(it), "a").unwrap());
    let read = |path: &str| std::fs::read_to_string(root.path().join(path)).unwrap();
    let hosts = ["gateway.example.org", "10.0.0.7", "fd00::7"].map(String::from).to_vec();
    let spec = CredentialSpec { hosts, ..CredentialSpec::new(Principal::new(Role::Node, "n")) };
    assert_eq!(old.issue(&spec, &root.path().join("n")).unwrap().hosts, spec.hosts);
    let both = read("old/ca.crt") + &read("new/ca.crt");
    std::fs::write(root.path().join("n/ca.crt"), &both).unwrap();
    for authority in [old, new] {
        authority.issue(&spec, &root.path().join("n")).unwrap();
        assert_eq!(read("n/ca.crt"), both);
    }
}

#[test]
fn only_a_node_is_accepted_as_a_server_and_each_handshake_has_its_own_keys() {
    let root = tempfile::tempdir().unwrap();
    let authority = Authority::create(&root.path().join("authority"), "a").unwrap();
    let node = issue(&authority, root.path(), Principal::new(Role::Node, "n"));
    let client = Principal::new(Role::Client, "c").with_volume("v", Access::Read);
    let client = issue(&authority, root.path(), client);
    let fabric = [TlsService::Fabric; 2];
    let tags = [(); 2].map(|()| {
        let secret = shake_hands(&client, &node, fabric).unwrap().secret();
        secret.frame_cipher(Protection::Encrypted, true, 0).protect(&mut [0; 8])
    });
    assert_ne!(tags[0], tags[1]);
    assert!(shake_hands(&node, &client, fabric).is_err_and(|why| why.contains("not a node's")));
    assert!(shake_hands(&client, &node, [TlsService::Grpc, TlsService::Fabric]).is_err());
}

#[test]
fn a_certificate_is_valid_for_its_cluster_and_its_time_with_some_leeway() {
    let root = tempfile::tempdir().unwrap();
    let authority = Authority::create(&root.path().join("authority"), "a").unwrap();
    issue(&authority, root.path(), Principal::new(Role::Node, "n"));
    let [own, issuer] = ["n/tls.crt", "n/ca.crt"]
        .map(|file| CertificateDer::from_pem_file(root.path().join(file)).unwrap());
    let verifier = |cluster: &str| Verifier {
        anchors: vec![webpki::anchor_from_trusted_cert(&issuer).unwrap().to_owned()],
        cluster: cluster.to_owned(),
        algorithms: verifier::provider().signature_verification_algorithms,
    };
    let certificate::Validity { from_s, until_s } = certificate::Validity::of(&own).unwrap();
    for (now_s, result) in [
        (from_s - 1000, Err(TrustError::NotYetValid)),
        (from_s - 600, Ok(())),
        (until_s + 600, Ok(())),
        (until_s + 1000, Err(TrustError::Expired)),
    ] {
        assert_eq!(verifier("a").verify(&own, &[], now_s, true), result);
    }
    let result = verifier("b").verify(&own, &[], from_s, false);
    assert_eq!(result, Err(TrustError::WrongCluster { ours: "b".into(), theirs: "a".into() }));
}

#[test]
fn mismatched_files_leave_the_old_credential_in_use() {
    let root = tempfile::tempdir().unwrap();
    let authority = Authority::create(&root.path().join("authority"), "a").unwrap();
    let [guard, _] =
        ["n", "m"].map(|name| issue(&authority, root.path(), Principal::new(Role::Node, name)));
    let before = guard.principal();
    for (file, fault) in [("tls.key", "is not the key"), ("tls.crt", "needs a restart")] {
        std::fs::copy(root.path().join("m").join(file), root.path().join("n").join(file)).unwrap();
        assert!(guard.reload().is_err_and(|error| error.to_string().contains(fault)));
        assert_eq!(guard.principal(), before);
    }
    issue(&authority, root.path(), Principal::new(Role::Node, "n"));
    assert!(guard.reload().unwrap() && guard.principal() != before);
}

#[test]
fn claims_that_are_not_understood_are_refused() {
    let parse = |text: &str| Principal::from_uris(text.split(' '), 7, CredentialId::default());
    let client = "spiffe://x/y cairn://a/client/c cairn://a/volume/v cairn://a/read-only-volume/*";
    let client = parse(client).unwrap();
    assert_eq!(["v", "w"].map(|name| client.access(name)), [Access::Write, Access::Read]);
    assert_eq!([6, 7].map(|freed| client.access_to("v", freed)), [Access::Write, Access::Read]);
    let later = parse("cairn://a/client/c cairn://a/volume/v urn:cairn:granted:9").unwrap();
    assert_eq!([8, 9].map(|freed| later.access_to("v", freed)), [Access::Write, Access::None]);
    for bad in [
        "cairn://a/client/c urn:cairn:granted:soon",
        "https://example.org/node/n",
        "cairn://a/volume/v",
        "cairn://a/node/*",
        "cairn://a/node/n/x",
        "cairn://a/authority/root",
        "cairn://a/client/c cairn://a/admin/c",
        "cairn://a/client/c cairn://b/volume/v",
        "cairn://a/client/c cairn://a/until/2030",
        "cairn://a/read-only/c cairn://a/volume/v",
    ] {
        assert!(parse(bad).is_err(), "{bad}");
    }
}
