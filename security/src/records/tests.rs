//! Tests of the record layer, against a `rustls` client and against a mirror image of itself.

use prost::Message;

use super::*;
use crate::{Authority, CredentialSpec, Guard, Role, TlsService, TlsSession};

/// Connects a client that uses only `rustls` to a server that uses a `RecordLayer`.
fn connect() -> (TlsSession, RecordLayer) {
    let root = tempfile::tempdir().unwrap();
    let authority = Authority::create(&root.path().join("authority"), "a").unwrap();
    authority
        .issue(&CredentialSpec::new(Principal::new(Role::Node, "n")), &root.path().join("n"))
        .unwrap();
    let guard = Guard::load(&root.path().join("n")).unwrap();
    let mut client = TlsSession::connect(&guard, TlsService::Nbd).unwrap();
    let mut server = ServerHandshake::new(&guard).unwrap();
    while server.session.is_handshaking() {
        server.session.receive_record(&client.take_output(), &mut Vec::new()).unwrap();
        client.receive_record(&server.session.take_output(), &mut Vec::new()).unwrap();
    }
    let server = server.finish().unwrap();
    assert_eq!(Some(server.peer()), guard.principal().as_ref());
    (client, server)
}

fn reload(server: RecordLayer) -> RecordLayer {
    let bytes = server.save().encode_to_vec();
    RecordLayer::restore(SavedRecordLayer::decode(&bytes[..]).unwrap()).unwrap()
}

/// The plaintext that the server decrypts from the client's output, and whether more may follow.
fn receive(client: &mut TlsSession, server: &mut RecordLayer) -> (Vec<u8>, bool) {
    let (output, mut all, mut plain, mut more) = (client.take_output(), vec![], vec![], true);
    let mut rest = &output[..];
    while let [_, _, _, high, low, ..] = *rest {
        let bytes = HEADER_BYTES + usize::from(u16::from_be_bytes([high, low]));
        more = server.decrypt(rest.split_off(..bytes).unwrap(), &mut plain).unwrap();
        all.extend(&plain);
    }
    (all, more)
}

/// Sends data both ways, and returns how many records the server sent.
fn exchange(client: &mut TlsSession, server: &mut RecordLayer) -> usize {
    let data: Vec<u8> = (0..=250).cycle().take(2 * FRAGMENT_BYTES_MAX + 1).collect();
    client.write(&data).unwrap();
    assert!(receive(client, server) == (data.clone(), true));
    let (mut plain, mut records) = (Vec::new(), 0);
    server.encrypt(&data, |record| {
        assert!(client.receive_record(record, &mut plain).unwrap());
        records += 1;
    });
    assert!(plain == data);
    records
}

/// Returns a client that can send records which `rustls` never would, and its server.
fn mirror(server: RecordLayer) -> (RecordLayer, RecordLayer) {
    let saved = server.save();
    let mut client = saved.clone();
    std::mem::swap(&mut client.sending_secret, &mut client.receiving_secret);
    std::mem::swap(&mut client.sending_sequence, &mut client.receiving_sequence);
    (RecordLayer::restore(client).unwrap(), RecordLayer::restore(saved).unwrap())
}

#[test]
fn data_key_updates_and_the_close_survive_a_save() {
    let (mut client, mut server) = connect();
    for _ in 0..3 {
        assert_eq!(exchange(&mut client, &mut server), 3);
        server = reload(server);
        client.0.refresh_traffic_keys().unwrap();
        assert_eq!(receive(&mut client, &mut server), (vec![], true));
        // The answer to the client's request is still owed.
        server = reload(server);
        assert_eq!(exchange(&mut client, &mut server), 4);
        server = reload(server);
    }
    client.0.send_close_notify();
    assert_eq!(receive(&mut client, &mut server), (vec![], false));
    assert!(!client.receive_record(&server.close_notify(), &mut Vec::new()).unwrap());
}

#[test]
fn a_key_is_replaced_before_its_limit() {
    let mut saved = connect().1.save();
    saved.sending_sequence = (1 << 24) - 2;
    let (mut client, mut server) = mirror(RecordLayer::restore(saved).unwrap());
    let (mut plain, mut lengths) = (Vec::new(), Vec::new());
    server.encrypt(&[7; FRAGMENT_BYTES_MAX + 1], |record| {
        assert!(client.decrypt(record, &mut plain).unwrap());
        lengths.push(plain.len());
    });
    assert_eq!((lengths, server.sending.sequence), (vec![FRAGMENT_BYTES_MAX, 0, 1], 1));
}

#[test]
fn a_key_update_may_be_split_across_records_and_a_save() {
    let (mut client, mut server) = mirror(connect().1);
    let mut plain = Vec::new();
    for fragment in [&[24, 0][..], &[0, 1], &[0]] {
        let record = client.record(ContentType::Handshake, fragment);
        assert!(server.decrypt(&record, &mut plain).unwrap());
        server = reload(server);
    }
    client.sending.update();
    reload(client).encrypt(b"new", |record| assert!(server.decrypt(record, &mut plain).unwrap()));
    assert_eq!(plain, b"new");
}

#[test]
fn records_that_break_the_rules_are_refused() {
    use ContentType::{Alert, ApplicationData, ChangeCipherSpec, Handshake};
    let saved = connect().1.save();
    let pair = || mirror(RecordLayer::restore(saved.clone()).unwrap());
    let cases: [&[(ContentType, &[u8])]; 8] = [
        &[(Handshake, &[24, 0, 0, 1, 2])],
        &[(Handshake, &[24, 0, 0, 1, 0, 24])],
        &[(Handshake, &[4, 0])],
        &[(Handshake, &[])],
        &[(Handshake, &[24]), (ApplicationData, b"x")],
        &[(Alert, &[2, 40])],
        &[(ChangeCipherSpec, &[1])],
        &[(ApplicationData, &[][..]); EMPTY_RECORDS_MAX as usize + 1],
    ];
    for records in cases {
        let (mut client, mut server) = pair();
        for (nth, &(kind, content)) in (1..).zip(records) {
            let outcome = server.decrypt(&client.record(kind, content), &mut Vec::new());
            assert_eq!(outcome.is_err(), nth == records.len(), "{records:?}");
        }
    }
    let record = pair().0.record(ApplicationData, b"data");
    for at in [0, 2, HEADER_BYTES, record.len() - 1] {
        let (mut damaged, mut plain) = (record.clone(), Vec::new());
        damaged[at] ^= 1;
        assert!(pair().1.decrypt(&damaged, &mut plain).is_err() && plain.is_empty());
    }
    let mut server = pair().1;
    assert_eq!([(); 2].map(|()| server.decrypt(&record, &mut Vec::new()).is_ok()), [true, false]);
}
