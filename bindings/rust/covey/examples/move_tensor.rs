//! Moves a tensor from a child process into this one, with no actors.

use covey::prost::Message;
use covey::{Access, Handle, Result, TransferOptions, Transport, TransportOptions};
use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

const SHAPE: [usize; 2] = [1024, 256];
const TAG: u64 = 1;
const TIMEOUT: Duration = Duration::from_secs(60);

fn weights() -> Vec<f32> {
    (0..SHAPE[0] * SHAPE[1]).map(|i| i as f32).collect()
}

/// The pipes carry small records, each after its length.
fn put(pipe: &mut impl Write, record: &[u8]) -> Result<()> {
    pipe.write_all(&(record.len() as u16).to_le_bytes())?;
    pipe.write_all(record)?;
    Ok(pipe.flush()?)
}

fn get(pipe: &mut impl Read) -> Result<Vec<u8>> {
    let mut length = [0; 2];
    pipe.read_exact(&mut length)?;
    let mut record = vec![0; u16::from_le_bytes(length).into()];
    pipe.read_exact(&mut record)?;
    Ok(record)
}

fn send(transport: &Transport) -> Result<()> {
    put(&mut std::io::stdout(), &transport.bind()?)?;
    let handle = Handle::decode(&get(&mut std::io::stdin())?[..])?;

    let source = transport.register(weights(), &SHAPE)?;
    let notify = TransferOptions::new().notify(TAG, b"");
    source.write_with(.., &handle, 0, notify).wait()?;
    Ok(())
}

fn receive(transport: &Transport) -> Result<()> {
    let mut child = Command::new(std::env::current_exe()?)
        .arg("send")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let address = get(child.stdout.as_mut().expect("it is piped"))?;
    let pipe = child.stdin.as_mut().expect("it is piped");

    let peer = transport.connect(&address, TIMEOUT).wait()?;
    let lent = transport.alloc::<f32>(&SHAPE)?.lend(peer, Access::Write)?;
    put(pipe, &lent.handle().encode_to_vec())?;
    transport.wait_for_write(TAG, 1, &[peer], TIMEOUT).wait()?;
    assert!(child.wait()?.success());
    let tensor = lent.revoke(TIMEOUT).wait()?;
    assert!(tensor.as_slice()? == weights());
    println!("{} elements arrived", tensor.len());
    Ok(())
}

fn main() -> Result<()> {
    let transport = Transport::new(&TransportOptions::default())?;
    match std::env::args().nth(1) {
        Some(_) => send(&transport),
        None => receive(&transport),
    }
}
