//! GGUF files and their block formats.
//!
//! [`Gguf`] opens a model's shards in place and checks them. Its [`Header`] holds the [`Metadata`] and a
//! [`TensorInfo`] for each tensor. A tensor's bytes are blocks of a [`Format`], which [`dequantize`] turns into
//! values. [`Writer`] makes new files.

mod architecture;
pub mod codebooks;
mod copies;
mod dequantize;
mod error;
mod foreign;
mod format;
mod guard;
mod header;
mod mapping;
mod metadata;
mod parse;
mod quantize;
mod reader;
mod scattered;
mod shard;
mod shard_name;
mod table;
mod value;
mod writer;

pub use architecture::{Architecture, UnsupportedArchitecture};
pub use dequantize::dequantize;
pub use error::{Error, Problem, quoted};
pub use format::Format;
pub use header::{Header, TensorInfo};
pub use metadata::{FromValue, Metadata, MetadataError};
pub use quantize::quantize;
pub use reader::Gguf;
pub use scattered::Read;
pub use shard::RemoteFile;
pub use shard_name::ShardName;
pub use table::{Announcement, Row, RowsAt, TABLE_BUFFER_BYTES, TableIo};
pub use value::{Array, Value};
pub use writer::Writer;
