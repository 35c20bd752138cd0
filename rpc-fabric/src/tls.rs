//! Driving TLS on a reactor. The fabric and the NBD gateway use it for their handshakes.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::time::Duration;

use cairn_reactor::net::{Reader, Stream};
use cairn_reactor::sync::Mutex;
use cairn_reactor::{Buf, Instant, now, sleep_until};
use cairn_security::{RECORD_BYTES_MAX, TlsSession};

const HEADER_BYTES: usize = 5;
/// From "change cipher spec" to "application data".
const RECORD_TYPES: std::ops::RangeInclusive<u8> = 20..=23;
/// The longest pause. A step that took longer was interrupted, and did not use the CPU throughout.
const PAUSE_MAX: Duration = Duration::from_millis(1);

/// A step of a handshake takes up to a third of a millisecond. A thread runs one step at a time and
/// pauses for as long after each, so that a flood of handshakes cannot starve its I/O.
#[derive(Default)]
struct HandshakeThrottle {
    /// Orders the accepted connections. A thread's own calls do without it, since its holder could
    /// be on an embedded reactor that the thread is not driving.
    turn: Mutex<()>,
    paused_until: Cell<Option<Instant>>,
}

thread_local! {
    static THROTTLE: Rc<HandshakeThrottle> = Rc::default();
}

/// Waits until a whole record is buffered, and returns its length. It consumes nothing, since the
/// bytes after the record may not be TLS.
pub async fn await_record(reader: &mut Reader) -> io::Result<usize> {
    let header = reader.peek(HEADER_BYTES).await?;
    let bytes = HEADER_BYTES + usize::from(u16::from_be_bytes([header[3], header[4]]));
    if !RECORD_TYPES.contains(&header[0]) || bytes > RECORD_BYTES_MAX {
        return Err(io::Error::new(ErrorKind::InvalidData, "the peer does not speak TLS"));
    }
    reader.peek(bytes).await.map(|_| bytes)
}

/// Decrypts the next record and appends it to `plain`. Returns whether more may follow.
pub async fn receive(
    session: &mut TlsSession,
    reader: &mut Reader,
    plain: &mut Vec<u8>,
) -> io::Result<bool> {
    let bytes = await_record(reader).await?;
    let outcome = session.receive_record(&reader.buffered()[..bytes], plain);
    reader.consume(bytes);
    outcome
}

pub async fn flush(session: &mut TlsSession, stream: &Stream) -> io::Result<()> {
    stream.send_all(Buf::copy_from(&session.take_output()).into()).await
}

/// Returns once the peer is authenticated. The next flush sends any remaining handshake bytes.
pub async fn shake_hands(session: &mut TlsSession, reader: &mut Reader) -> io::Result<()> {
    // A C program may reconnect from its exit handlers, when the thread's throttle has gone.
    let throttle = THROTTLE.try_with(Rc::clone).unwrap_or_default();
    while session.is_handshaking() {
        flush(session, reader.stream()).await?;
        await_record(reader).await?;
        let turn = if session.is_server() { Some(throttle.turn.lock().await) } else { None };
        while let Some(until) = throttle.paused_until.get().filter(|&until| until > now()) {
            sleep_until(until).await;
        }
        let began = now();
        let outcome = receive(session, reader, &mut Vec::new()).await;
        throttle.paused_until.set(Some(now() + began.elapsed().min(PAUSE_MAX)));
        drop(turn);
        if !matches!(outcome, Ok(true)) {
            // The alert tells the peer why.
            flush(session, reader.stream()).await.ok();
            return Err(outcome.err().unwrap_or_else(|| ErrorKind::UnexpectedEof.into()));
        }
    }
    Ok(())
}
