//! A way to a broker that can hold up one step of a transaction.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};

use parking_lot::Mutex;

use super::brokers::CALL_TIMEOUT;

/// The keys of the requests Produce, InitProducerId, AddPartitionsToTxn and EndTxn.
pub const STEPS: [u16; 4] = [0, 22, 24, END_TRANSACTION];
pub const END_TRANSACTION: u16 = 26;

struct Trap {
    springs: Box<dyn FnMut(u16) -> bool + Send>,
    caught: Sender<Caught>,
}

/// A request that is held. Nothing behind it gets through.
pub struct Caught {
    pub key: u16,
    frame: Vec<u8>,
    broker: TcpStream,
}

impl Caught {
    /// Has the broker get it.
    pub fn deliver(mut self) {
        self.broker.write_all(&self.frame).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(30));
    }
}

pub struct Proxy(Arc<Mutex<Option<Trap>>>);

fn forward(
    mut client: TcpStream,
    mut broker: TcpStream,
    trap: &Mutex<Option<Trap>>,
) -> std::io::Result<()> {
    loop {
        let mut frame = vec![0; 4];
        client.read_exact(&mut frame)?;
        (&client)
            .take(u32::from_be_bytes(frame[..].try_into().unwrap()).into())
            .read_to_end(&mut frame)?;
        let key = frame.get(4..6).map_or(u16::MAX, |key| u16::from_be_bytes([key[0], key[1]]));
        if let Some(trap) = trap.lock().take_if(|trap| STEPS.contains(&key) && (trap.springs)(key))
        {
            client.shutdown(Shutdown::Read)?;
            return trap.caught.send(Caught { key, frame, broker }).map_err(std::io::Error::other);
        }
        broker.write_all(&frame)?;
    }
}

impl Proxy {
    pub fn start((front, back): (u16, u16)) -> Self {
        let (listener, proxy) =
            (TcpListener::bind(("127.0.0.1", front)).unwrap(), Self(Arc::default()));
        let trap = proxy.0.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (Ok(broker), trap) = (TcpStream::connect(("127.0.0.1", back)), trap.clone())
                else {
                    return;
                };
                let _ = (client.set_nodelay(true), broker.set_nodelay(true));
                let (mut answers, mut asker) =
                    (broker.try_clone().unwrap(), client.try_clone().unwrap());
                let closer = broker.try_clone().unwrap();
                std::thread::spawn(move || std::io::copy(&mut answers, &mut asker));
                std::thread::spawn(move || {
                    forward(client, broker, &trap).or_else(|_| closer.shutdown(Shutdown::Both))
                });
            }
        });
        proxy
    }

    /// Sets a trap for the first step that `springs` it, and returns what waits for that.
    pub fn trap<F: FnMut(u16) -> bool + Send + 'static>(
        &self,
        springs: F,
    ) -> impl FnOnce() -> Caught + use<F> {
        let (caught, waiting) = channel();
        *self.0.lock() = Some(Trap { springs: Box::new(springs), caught });
        move || waiting.recv_timeout(CALL_TIMEOUT).expect("no such step came")
    }
}
