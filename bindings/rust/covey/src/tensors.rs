//! Sets of named tensors. Peers reach them at any time, so, like `Shared` buffers, they give copies.

use crate::buffer::layout_of;
use crate::error::check;
use crate::ffi::{self, c_string, options, AnyThread};
use crate::{sys, Element, Error, Result, Status, Transport};
use std::ffi::{c_void, CString};
use std::mem::size_of_val;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Where memory is allocated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    /// Host memory.
    Host,
    /// The GPU with this CUDA ordinal.
    Gpu(u16),
}

impl Device {
    pub(crate) fn to_raw(self) -> sys::covey_device {
        match self {
            Self::Host => sys::COVEY_HOST as _,
            Self::Gpu(ordinal) => i32::from(ordinal) + 1,
        }
    }
}

/// Describes a named tensor, or a box of one.
#[derive(Clone)]
pub struct Block {
    name: CString,
    layout: sys::covey_layout,
    whole: [i64; sys::COVEY_MAX_DIMS as usize],
    start: [i64; sys::COVEY_MAX_DIMS as usize],
}

impl Block {
    /// A whole tensor.
    pub fn new<T: Element>(name: &str, shape: &[usize]) -> Result<Self> {
        Ok(Self {
            name: c_string(name)?,
            layout: layout_of::<T>(shape)?.0,
            whole: Default::default(),
            start: Default::default(),
        })
    }

    /// Narrows it to part `rank` of `ranks` along `dimension`. Earlier parts are one longer where
    /// the length does not divide.
    pub fn shard(mut self, dimension: u32, rank: usize, ranks: usize) -> Result<Self> {
        let mut raw = self.to_raw();
        check(unsafe { sys::covey_block_shard(&mut raw, dimension, rank, ranks) })?;
        (self.layout, self.whole, self.start) = (raw.layout, raw.whole, raw.start);
        Ok(self)
    }

    fn to_raw(&self) -> sys::covey_block {
        sys::covey_block {
            name: self.name.as_ptr(),
            layout: self.layout,
            whole: self.whole,
            start: self.start,
            ..Default::default()
        }
    }
}

/// A fixed list of blocks in one registered allocation, each known by its index.
///
/// Making, copying, hashing and saving take time in proportion to the bytes: do them on a thread
/// that may block.
pub struct Tensors {
    raw: AnyThread<sys::covey_tensors>,
    _transport: Transport,
}

fn c_path(path: &Path) -> Result<CString> {
    CString::new(path.as_os_str().as_bytes())
        .map_err(|_| Error::new(Status::INVALID, format!("{path:?} holds a NUL")))
}

impl Tensors {
    fn made_by(
        transport: &Transport,
        make: impl FnOnce(*mut *mut sys::covey_tensors) -> sys::covey_status,
    ) -> Result<Self> {
        let raw = ffi::output(make)?;
        // The value owns the reference, and may outlive the actor whose handler made it.
        unsafe { sys::covey_tensors_disown(raw) };
        Ok(Self {
            raw: AnyThread::new(raw),
            _transport: transport.clone(),
        })
    }

    /// Allocates the blocks, zeroed.
    pub fn new(transport: &Transport, blocks: &[Block], device: Device) -> Result<Self> {
        let raw: Vec<_> = blocks.iter().map(Block::to_raw).collect();
        let options = options!(covey_tensors_options {
            device: device.to_raw()
        });
        Self::made_by(transport, |made| unsafe {
            sys::covey_tensors_create(transport.as_raw(), raw.as_ptr(), raw.len(), &options, made)
        })
    }

    /// Loads all of a safetensors file, a Hugging Face index, or a directory, which gives what
    /// transformers would load or else a mesh's shards. For a part of it, make its blocks and
    /// [`fill`](Self::fill) them.
    pub fn load(transport: &Transport, path: impl AsRef<Path>, device: Device) -> Result<Self> {
        let path = c_path(path.as_ref())?;
        let options = options!(covey_load_options {
            device: device.to_raw()
        });
        Self::made_by(transport, |made| unsafe {
            sys::covey_tensors_load(transport.as_raw(), path.as_ptr(), &options, made)
        })
    }

    /// Fills every block from a checkpoint. A mismatch is refused before anything is changed.
    pub fn fill(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let path = c_path(path.as_ref())?;
        check(unsafe { sys::covey_tensors_fill(self.as_raw(), path.as_ptr()) })
    }

    /// Writes a safetensors file. `path` gets all of it, or stays as it was.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = c_path(path.as_ref())?;
        check(unsafe { sys::covey_tensors_save(self.as_raw(), path.as_ptr()) })
    }

    /// Saves one rank's part of a mesh's checkpoint in `directory`. Every rank gives the same
    /// `step`, and another at each save. The directory loads only with all the shards of one step.
    pub fn save_shard(
        &self,
        directory: impl AsRef<Path>,
        rank: usize,
        ranks: usize,
        step: u64,
    ) -> Result<()> {
        let (set, directory) = (self.as_raw(), c_path(directory.as_ref())?);
        check(unsafe { sys::covey_tensors_save_shard(set, directory.as_ptr(), rank, ranks, step) })
    }

    /// For the functions of [`sys`].
    pub fn as_raw(&self) -> *mut sys::covey_tensors {
        self.raw.get()
    }

    /// How many blocks it has.
    pub fn count(&self) -> usize {
        unsafe { sys::covey_tensors_count(self.as_raw()) }
    }

    /// The index of a block with that name.
    pub fn find(&self, name: &str) -> Result<usize> {
        let (name, mut index) = (c_string(name)?, 0);
        check(unsafe { sys::covey_tensors_find(self.as_raw(), name.as_ptr(), &mut index) })?;
        Ok(index)
    }

    fn block(&self, index: usize) -> Result<&sys::covey_block> {
        // SAFETY: blocks never change, and live as long as the set.
        unsafe { sys::covey_tensors_block(self.as_raw(), index).as_ref() }.ok_or_else(|| {
            let text = format!("a set of {} blocks has no block {index}", self.count());
            Error::new(Status::OUT_OF_BOUNDS, text)
        })
    }

    /// A block's name.
    pub fn name(&self, index: usize) -> Result<String> {
        Ok(unsafe { ffi::text(self.block(index)?.name) })
    }

    /// A block's own shape.
    pub fn shape(&self, index: usize) -> Result<&[i64]> {
        let layout = &self.block(index)?.layout;
        Ok(&layout.shape[..layout.dims as usize])
    }

    /// A block's first element; a device address for GPU memory, and NULL if it is empty.
    pub fn as_ptr(&self, index: usize) -> Result<*mut c_void> {
        Ok(self.block(index)?.data)
    }

    fn check_dtype<T: Element>(&self, index: usize) -> Result<()> {
        let dtype = self.block(index)?.layout.dtype;
        if T::DTYPE == dtype || T::DTYPE == u8::DTYPE {
            return Ok(());
        }
        let name = self.name(index)?;
        let dtype = unsafe { ffi::text(sys::covey_dtype_name(dtype)) };
        let text = format!("{name:?} is {dtype}, not {}", std::any::type_name::<T>());
        Err(Error::new(Status::INVALID, text))
    }

    /// Copies out all of a block, as its own type or as `u8`.
    pub fn copy_to<T: Element>(&self, index: usize, values: &mut [T]) -> Result<()> {
        self.check_dtype::<T>(index)?;
        let (bytes, to) = (size_of_val(values) as u64, values.as_mut_ptr().cast());
        check(unsafe { sys::covey_tensors_get(self.as_raw(), index, to, bytes) })
    }

    /// Copies in all of a block, as its own type or as `u8`.
    pub fn copy_from<T: Element>(&mut self, index: usize, values: &[T]) -> Result<()> {
        self.check_dtype::<T>(index)?;
        let (bytes, from) = (size_of_val(values) as u64, values.as_ptr().cast());
        check(unsafe { sys::covey_tensors_put(self.as_raw(), index, from, bytes) })
    }

    /// A checksum of the values. Those of a model's shards add up, wrapping, to the model's.
    pub fn hash(&self) -> Result<u64> {
        let mut hash = 0;
        check(unsafe { sys::covey_tensors_hash(self.as_raw(), &mut hash) })?;
        Ok(hash)
    }
}

impl Drop for Tensors {
    fn drop(&mut self) {
        unsafe { sys::covey_tensors_release(self.as_raw()) }
    }
}
