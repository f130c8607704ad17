use crate::error::check;
use crate::{sys, Peer, Result};
use prost::Message as _;

/// Names a buffer that peers may reach. It holds no keys, and can be a field of a message.
#[derive(Clone, PartialEq, Eq, Hash, prost::Message)]
pub struct Handle {
    #[prost(fixed64, tag = "1")]
    owner: u64,
    #[prost(bytes = "vec", tag = "2")]
    host: Vec<u8>,
    #[prost(uint32, tag = "3")]
    port: u32,
    #[prost(uint32, tag = "4")]
    access: u32,
    #[prost(uint64, tag = "5")]
    id: u64,
    #[prost(uint64, tag = "6")]
    generation: u64,
    #[prost(uint64, tag = "7")]
    bytes: u64,
    #[prost(int32, tag = "8")]
    device: i32,
    #[prost(int32, tag = "9")]
    dtype: i32,
    #[prost(int64, repeated, tag = "10")]
    shape: Vec<i64>,
    #[prost(int64, repeated, tag = "11")]
    strides: Vec<i64>,
}

crate::messages! { Handle = "covey.Handle"; }

impl Handle {
    /// The transport that has the memory.
    pub fn owner(&self) -> Peer {
        self.owner
    }

    /// The memory's size.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The tensor's shape.
    pub fn shape(&self) -> &[i64] {
        &self.shape
    }

    /// The same handle, from [`sys`].
    pub fn from_raw(raw: &sys::covey_handle) -> Result<Self> {
        let (mut bytes, mut length) = ([0; sys::COVEY_HANDLE_BYTES as usize], 0);
        check(unsafe { sys::covey_handle_to_bytes(raw, bytes.as_mut_ptr(), &mut length) })?;
        Ok(Self::decode(&bytes[..length]).expect("libcovey encodes a covey.Handle"))
    }

    /// The same handle, for [`sys`]. It fails if the handle is malformed.
    pub fn to_raw(&self) -> Result<sys::covey_handle> {
        let (bytes, mut raw) = (self.encode_to_vec(), Default::default());
        check(unsafe {
            sys::covey_handle_from_bytes(bytes.as_ptr().cast(), bytes.len(), &mut raw)
        })?;
        Ok(raw)
    }
}

/// What a peer may do with a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Access {
    Read = sys::COVEY_READ as _,
    Write = sys::COVEY_WRITE as _,
    ReadWrite = (sys::COVEY_READ | sys::COVEY_WRITE) as _,
}
