//! What a model's files hold, without the data.

use std::collections::HashMap;

use crate::{Format, Metadata, quoted};

/// One tensor and where it lies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    /// Unique across shards.
    pub name: String,
    /// As stored: the first dimension is contiguous.
    pub shape: Vec<u64>,
    /// How the values are stored.
    pub format: Format,
    /// Which file holds it, from 0.
    pub shard: usize,
    /// Bytes from the start of that file.
    pub offset: u64,
    /// Bytes of data.
    pub bytes: u64,
}

impl TensorInfo {
    /// The number of values.
    pub fn values(&self) -> u64 {
        self.shape.iter().product()
    }
}

/// The bytes that a tensor takes, or why it cannot be stored.
pub(crate) fn tensor_bytes(name: &str, shape: &[u64], format: Format) -> Result<u64, String> {
    const MAX_VALUES: u64 = 1 << 48;
    let (row, block) = (shape.first().copied().unwrap_or(1), format.block_values() as u64);
    if !row.is_multiple_of(block) {
        return Err(format!(
            "tensor {} has rows of {row} values, but {format} needs a multiple of {block}",
            quoted(name)
        ));
    }
    shape
        .iter()
        .try_fold(1u64, |values, &size| values.checked_mul(size).filter(|&values| values.max(size) <= MAX_VALUES))
        .map(|values| values / block * format.block_bytes() as u64)
        .ok_or_else(|| format!("tensor {} has the impossible shape {shape:?}", quoted(name)))
}

/// The metadata and tensors of all shards, as one.
#[derive(Clone, Debug, Default)]
pub struct Header {
    metadata: Metadata,
    tensors: Vec<TensorInfo>,
    places: HashMap<String, usize>,
    sidecar: Option<Box<Header>>,
}

impl Header {
    /// Indexes `tensors` by name.
    pub fn new(metadata: Metadata, tensors: Vec<TensorInfo>) -> Self {
        let places = tensors.iter().enumerate().map(|(place, tensor)| (tensor.name.clone(), place)).collect();
        Header { metadata, tensors, places, sidecar: None }
    }

    /// This header with a sidecar's beside it, whose shards are numbered from `first_shard`.
    pub fn with_sidecar(&self, sidecar: &Header, first_shard: usize) -> Header {
        let mut sidecar = Box::new(sidecar.clone());
        sidecar.tensors.iter_mut().for_each(|tensor| tensor.shard += first_shard);
        Header { sidecar: Some(sidecar), ..self.clone() }
    }

    /// The attached sidecar's own keys and tensors, which the other methods leave out.
    pub fn sidecar(&self) -> Option<&Header> {
        self.sidecar.as_deref()
    }

    /// The keys of the first shard.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Every tensor, by shard and then in the order of its table.
    pub fn tensors(&self) -> &[TensorInfo] {
        &self.tensors
    }

    /// The tensor with this name.
    pub fn tensor(&self, name: &str) -> Option<&TensorInfo> {
        self.places.get(name).map(|&place| &self.tensors[place])
    }
}
