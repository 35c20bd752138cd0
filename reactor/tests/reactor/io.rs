//! Sockets and disks without faults.

use std::io::ErrorKind;

use cairn_reactor::disk::{Disk, OpenError};
use cairn_reactor::net::{BindError, Listener, Reader, Stream};
use cairn_reactor::{ALIGNMENT_BYTES, Buf, BufList, sleep, spawn, timeout};

use crate::{DISK_BYTES, Fixture, ms, noise};

on_both!(
    a_reader_that_stays_on_its_thread_sees_every_byte_and_every_end,
    frames_of_every_size_arrive_intact,
    a_timed_out_read_loses_nothing,
    shutdown_and_close_end_the_stream,
    a_stream_moves_to_another_thread,
    binding_names_what_is_wrong,
    a_disk_keeps_what_is_written,
    a_disk_refuses_misuse,
);

pub async fn tcp_pair() -> (Stream, Stream) {
    let listener = Listener::bind_tcp(([127, 0, 0, 1], 0).into()).unwrap();
    let client = Stream::connect_tcp(listener.local_addr().unwrap()).await.unwrap();
    assert_eq!(client.peer_addr(), listener.local_addr());
    (client, listener.accept().await.unwrap())
}

async fn frames_of_every_size_arrive_intact(fixture: Fixture) {
    let path = fixture.dir.join("socket");
    let listener = Listener::bind_unix(&path).unwrap();
    let unix = (Stream::connect_unix(&path).await.unwrap(), listener.accept().await.unwrap());
    let source = noise(1, 5 << 20);
    // More buffers than one call can send, and one larger than any socket's buffer.
    let sizes = (0..1500).chain([4096, 40_000, source.len(), 3]);
    let frames: Vec<Buf> = sizes.map(|len| source.slice(source.len() - len..)).collect();
    for (client, server) in [unix, tcp_pair().await] {
        let framed = |frame: &Buf| [Buf::copy_from(&frame.len().to_le_bytes()), frame.clone()];
        let all: BufList = frames.iter().flat_map(framed).collect();
        spawn(async move { client.send_all(all).await.unwrap() });
        let mut reader = Reader::new(&server);
        for frame in &frames {
            let len = usize::from_le_bytes(reader.read_array().await.unwrap());
            let body = reader.read_buf(len).await.unwrap();
            assert_eq!(&body, frame);
            assert!(len == 0 || body.as_ptr().addr().is_multiple_of(ALIGNMENT_BYTES));
        }
        assert!(reader.at_end().await.unwrap());
    }
}

async fn a_timed_out_read_loses_nothing(_: Fixture) {
    let (client, server) = tcp_pair().await;
    assert!(timeout(ms(2), Reader::new(&server).at_end()).await.is_err());
    sleep(ms(1)).await;
    let mut reader = Reader::new(&server);
    client.send_all(Buf::copy_from(b"ab").into()).await.unwrap();
    assert!(timeout(ms(5), reader.read_array::<4>()).await.is_err());
    client.send_all(Buf::copy_from(b"cdxxe").into()).await.unwrap();
    assert_eq!(&reader.read_array().await.unwrap(), b"abcd");
    reader.skip(2).await.unwrap();
    assert_eq!(reader.peek(1).await.unwrap(), b"e");
}

async fn shutdown_and_close_end_the_stream(_: Fixture) {
    let (client, server) = tcp_pair().await;
    let mut reader = Reader::new(&server);
    let waiting = spawn(async move { reader.read_array::<1>().await });
    sleep(ms(1)).await;
    server.shutdown();
    assert_eq!(waiting.await.unwrap_err().kind(), ErrorKind::UnexpectedEof);
    assert!(server.send_all(noise(0, 1).into()).await.is_err());
    assert!(Reader::new(&client).at_end().await.unwrap());

    // A receive in flight must not keep a dropped stream open.
    let (client, server) = tcp_pair().await;
    assert!(timeout(ms(1), async move { Reader::new(&server).at_end().await }).await.is_err());
    assert!(Reader::new(&client).at_end().await.unwrap());
    while client.send_all(noise(0, 100).into()).await.is_ok() {}
}

async fn a_stream_moves_to_another_thread(fixture: Fixture) {
    let (client, server) = tcp_pair().await;
    client.send_all(Buf::copy_from(b"123").into()).await.unwrap();
    let mut reader = Reader::new(&server);
    assert_eq!(&reader.read_array().await.unwrap(), b"1");
    let (detached, unread) = reader.detach();
    drop(server);
    let rest = fixture.other_thread.spawn(move || async move {
        Reader::resume(&detached.attach(), &unread).read_array().await.unwrap()
    });
    client.send_all(Buf::copy_from(b"4").into()).await.unwrap();
    assert_eq!(&rest.await.unwrap(), b"234");
}

async fn binding_names_what_is_wrong(fixture: Fixture) {
    let listener = Listener::bind_tcp(([127, 0, 0, 1], 0).into()).unwrap();
    let address = listener.local_addr().unwrap();
    assert!(matches!(Listener::bind_tcp(address), Err(BindError::PortTaken(_))));
    assert!(timeout(ms(1), listener.accept()).await.is_err());
    drop(listener);
    drop(Listener::bind_tcp(address).unwrap());

    let long = fixture.dir.join("x".repeat(108));
    assert!(matches!(Listener::bind_unix(&long), Err(BindError::PathTooLong(_))));
    let path = fixture.dir.join("socket");
    let live = Listener::bind_unix(&path).unwrap();
    assert!(matches!(Listener::bind_unix(&path), Err(BindError::SocketInUse(_))));
    drop(live);
    let refused = Stream::connect_unix(&path).await.unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::ConnectionRefused);
    Listener::bind_unix(&path).unwrap();
}

async fn a_disk_keeps_what_is_written(fixture: Fixture) {
    let disk = Disk::open(&fixture.disk).unwrap();
    assert_eq!(disk.size_bytes(), DISK_BYTES);
    assert!(disk.physical_block_bytes() >= if fixture.disk.is_file() { 4096 } else { 512 });
    let data = noise(2, 1200 * 4096);
    let blocks = || (0..data.len()).step_by(4096).map(|at| (at, data.slice(at..at + 4096)));
    // More requests than the ring has entries, and more buffers than one write takes.
    let writes: Vec<_> = blocks().map(|(at, block)| disk.write_at(at as u64, block)).collect();
    let gathered: BufList = blocks().map(|(_, block)| block).collect();
    disk.write_durable_at(8 << 20, gathered).await.unwrap();
    for write in writes {
        write.await.unwrap();
    }
    disk.flush().await.unwrap();
    assert_eq!(disk.read_at(0, data.len()).await.unwrap(), data);
    disk.discard(0, 8 << 20).await.unwrap();
    assert_eq!(disk.read_at(8 << 20, data.len()).await.unwrap(), data);
}

async fn a_disk_refuses_misuse(fixture: Fixture) {
    let disk = Disk::open(&fixture.disk).unwrap();
    assert!(matches!(Disk::open(&fixture.disk), Err(OpenError::InUse(_))));
    assert!(matches!(Disk::open(fixture.dir.join("none")), Err(OpenError::NotFound(_))));
    let data = noise(3, 8192);
    for (offset, part) in [(1, 0..4096), (0, 0..100), (0, 1..4097), (DISK_BYTES, 0..4096)] {
        let error = disk.write_at(offset, data.slice(part)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
    }
    drop(disk);
    Disk::open(&fixture.disk).unwrap();
}

async fn a_reader_that_stays_on_its_thread_sees_every_byte_and_every_end(_: Fixture) {
    for ending in ["the peer closes", "a local shutdown", "the reader goes"] {
        let (client, server) = tcp_pair().await;
        let mut reader = Reader::new(&server);
        drop(server);
        reader.stay_on_thread();
        for nth in 0..300 {
            let data = noise(nth, if nth == 100 { 1 << 20 } else { 100 });
            let (sent, received) = futures_util::future::join(
                client.send_all(data.clone().into()),
                reader.read_buf(data.len()),
            )
            .await;
            sent.unwrap();
            assert_eq!(received.unwrap(), data);
        }
        if ending == "the reader goes" {
            drop(reader);
            assert!(Reader::new(&client).at_end().await.unwrap());
            continue;
        }
        client.send_all(noise(0, 10).into()).await.unwrap();
        if ending == "the peer closes" {
            drop(client);
            assert_eq!(reader.read_buf(10).await.unwrap(), noise(0, 10));
        } else {
            reader.stream().shutdown();
        }
        while !reader.at_end().await.unwrap_or(true) {
            reader.consume(reader.buffered().len());
        }
    }
}
