//! Parses and checks the header of one GGUF file. Nothing in the file is trusted.

use crate::header::tensor_bytes;
use crate::shard::Shard;
use crate::{Array, Format, Metadata, Problem, TensorInfo, Value, foreign, quoted};

// The largest published headers have about 60 keys, 1,300 tensors, 750,000 array elements and 11 MB.
const MAX_KEYS: u64 = 1 << 16;
const MAX_TENSORS: u64 = 1 << 18;
const MAX_ELEMENTS: u64 = 1 << 23;
const MAX_HEADER_BYTES: u64 = 256 << 20;
const MAX_NAME_BYTES: u64 = 1 << 16;
const MAX_NESTING: usize = 4;
pub(crate) const MAX_RANK: usize = 4;

/// The header is read in pieces, each as long as all before it, within these bounds.
const PIECE_BYTES: std::ops::RangeInclusive<usize> = 64 << 10..=2 << 20;

/// Types that ggml defines and cuesta does not read.
const OTHER_TYPES: &[(u32, &str)] = &[
    (9, "Q8_1"),
    (15, "Q8_K"),
    (24, "I8"),
    (25, "I16"),
    (26, "I32"),
    (27, "I64"),
    (28, "F64"),
    (31, "Q4_0_4_4"),
    (32, "Q4_0_4_8"),
    (33, "Q4_0_8_8"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (41, "Q1_0"),
    (142, "PQ2_0"),
];

/// One file's header. Offsets are from the file's start, and every tensor lies inside the file.
pub(crate) struct Parsed {
    pub metadata: Metadata,
    pub tensors: Vec<TensorInfo>,
}

pub(crate) fn parse(shard: &Shard) -> Result<Parsed, Problem> {
    let mut cursor = Cursor { shard, start: Vec::new(), position: 0, elements: 0 };
    cursor.read_to(0)?;
    let file = &cursor.start;
    if file.is_empty() || !b"GGUF".starts_with(&file[..file.len().min(4)]) {
        return Err(Problem::Foreign(foreign::describe(file)));
    }
    cursor.take(4)?;
    check_version(cursor.u32()?)?;
    let tensor_count = cursor.count("tensors", MAX_TENSORS)?;
    let key_count = cursor.count("keys", MAX_KEYS)?;

    let mut metadata = Metadata::new();
    for _ in 0..key_count {
        let key = cursor.string(MAX_NAME_BYTES)?;
        let value = cursor.value().map_err(|problem| match problem {
            Problem::Damaged(cause) => Problem::Damaged(format!("in key {}, {cause}", quoted(&key))),
            other => other,
        })?;
        if metadata.insert(key.as_str(), value).is_some() {
            return Err(Problem::Damaged(format!("key {} appears twice", quoted(&key))));
        }
    }
    let tensors = (0..tensor_count).map(|_| cursor.tensor()).collect::<Result<Vec<_>, _>>();
    let mut tensors = tensors.map_err(|problem| problem.or_architecture(&metadata))?;
    let alignment = alignment(&metadata).map_err(Problem::Damaged)?;
    place(&mut tensors, (cursor.position as u64).next_multiple_of(alignment), alignment, shard.len)?;
    Ok(Parsed { metadata, tensors })
}

fn check_version(version: u32) -> Result<(), Problem> {
    match version {
        2 | 3 => Ok(()),
        _ if matches!(version.swap_bytes(), 1..=3) => {
            Err(Problem::Unsupported("this GGUF is big-endian; use the little-endian release".into()))
        }
        _ => Err(Problem::Unsupported(format!("GGUF version {version} is not supported, only versions 2 and 3"))),
    }
}

/// The multiple of bytes at which tensors start.
pub(crate) fn alignment(metadata: &Metadata) -> Result<u64, String> {
    match metadata.optional::<u32>("general.alignment").map_err(|error| error.to_string())? {
        None => Ok(32),
        Some(alignment) if alignment.is_power_of_two() => Ok(alignment.into()),
        Some(alignment) => Err(format!("general.alignment is {alignment}, not a power of two")),
    }
}

/// Makes offsets absolute, and checks that the tensors lie apart and inside the file.
fn place(tensors: &mut [TensorInfo], data_start: u64, alignment: u64, file_bytes: u64) -> Result<(), Problem> {
    for tensor in tensors.iter_mut() {
        if !tensor.offset.is_multiple_of(alignment) || tensor.offset > 1 << 56 {
            let (name, offset) = (quoted(&tensor.name), tensor.offset);
            return Err(Problem::Damaged(format!("tensor {name} has the impossible offset {offset}")));
        }
        tensor.offset += data_start;
    }
    let mut in_order: Vec<&TensorInfo> = tensors.iter().collect();
    in_order.sort_by_key(|tensor| (tensor.offset, tensor.bytes));
    if let Some(pair) = in_order.windows(2).find(|pair| pair[0].offset + pair[0].bytes > pair[1].offset) {
        let overlap = format!("tensors {} and {} overlap", quoted(&pair[0].name), quoted(&pair[1].name));
        return Err(match pair[0].format {
            Format::Q2_0 => Problem::Unsupported(format!(
                "{overlap}: the file is damaged, or its type 42 is PrismML's 128-value format and not Q2_0; \
                 use a release made for upstream llama.cpp"
            )),
            _ => Problem::Damaged(overlap),
        });
    }
    match in_order.last().map(|last| last.offset + last.bytes) {
        Some(end) if end > file_bytes => {
            Err(Problem::Cut(format!("it has {file_bytes} bytes, but its tensors need {end}")))
        }
        _ => Ok(()),
    }
}

struct Cursor<'a> {
    shard: &'a Shard,
    /// As much of the file as has been read.
    start: Vec<u8>,
    position: usize,
    /// Array elements so far, which bounds the memory that a header can claim.
    elements: u64,
}

impl Cursor<'_> {
    /// Reads a piece beyond `end`, or to the end of the file.
    fn read_to(&mut self, end: usize) -> Result<(), Problem> {
        let known = self.start.len();
        let wanted = end + known.clamp(*PIECE_BYTES.start(), *PIECE_BYTES.end());
        self.start.resize(self.shard.len.min(wanted as u64) as usize, 0);
        self.shard.read(known as u64, &mut self.start[known..]).map_err(|error| error.problem)
    }

    fn take(&mut self, bytes: usize) -> Result<&[u8], Problem> {
        let end = self.position + bytes;
        if end as u64 > MAX_HEADER_BYTES {
            return Err(Problem::Damaged(format!("it is longer than the limit of {MAX_HEADER_BYTES} bytes")));
        }
        if end as u64 > self.shard.len {
            return Err(Problem::Cut(format!("it ends inside its header, after {} bytes", self.shard.len)));
        }
        if end > self.start.len() {
            self.read_to(end)?;
        }
        Ok(&self.start[std::mem::replace(&mut self.position, end)..end])
    }

    fn number<T, const N: usize>(&mut self, decode: fn([u8; N]) -> T) -> Result<T, Problem> {
        Ok(decode(self.take(N)?.as_chunks().0[0]))
    }

    fn numbers<T, const N: usize>(&mut self, count: usize, decode: fn([u8; N]) -> T) -> Result<Vec<T>, Problem> {
        Ok(self.take(count * N)?.as_chunks().0.iter().copied().map(decode).collect())
    }

    fn u32(&mut self) -> Result<u32, Problem> {
        self.number(u32::from_le_bytes)
    }

    fn count(&mut self, what: &str, limit: u64) -> Result<usize, Problem> {
        match self.number(u64::from_le_bytes)? {
            count if count <= limit => Ok(count as usize),
            count => Err(Problem::Damaged(format!("it claims {count} {what}, and the limit is {limit}"))),
        }
    }

    /// Some vocabularies hold tokens that are not UTF-8, so bad bytes are replaced and not refused.
    fn string(&mut self, max_bytes: u64) -> Result<String, Problem> {
        let length = self.count("bytes in a string", max_bytes)?;
        Ok(String::from_utf8_lossy(self.take(length)?).into_owned())
    }

    fn value(&mut self) -> Result<Value, Problem> {
        Ok(match self.u32()? {
            8 => Value::String(self.string(MAX_HEADER_BYTES)?),
            9 => Value::Array(self.array(1)?),
            scalar => self.elements(scalar, 1, 0)?.get(0).expect("one element was read"),
        })
    }

    fn array(&mut self, depth: usize) -> Result<Array, Problem> {
        if depth > MAX_NESTING {
            return Err(Problem::Damaged(format!("arrays nest deeper than the limit of {MAX_NESTING}")));
        }
        let element_type = self.u32()?;
        let count = self.count("array elements", MAX_ELEMENTS - self.elements)?;
        self.elements += count as u64;
        self.elements(element_type, count, depth)
    }

    fn elements(&mut self, type_id: u32, count: usize, depth: usize) -> Result<Array, Problem> {
        Ok(match type_id {
            0 => Array::U8(self.numbers(count, u8::from_le_bytes)?),
            1 => Array::I8(self.numbers(count, i8::from_le_bytes)?),
            2 => Array::U16(self.numbers(count, u16::from_le_bytes)?),
            3 => Array::I16(self.numbers(count, i16::from_le_bytes)?),
            4 => Array::U32(self.numbers(count, u32::from_le_bytes)?),
            5 => Array::I32(self.numbers(count, i32::from_le_bytes)?),
            6 => Array::F32(self.numbers(count, f32::from_le_bytes)?),
            7 => Array::Bool(self.numbers(count, |[byte]| byte != 0)?),
            8 => Array::String((0..count).map(|_| self.string(MAX_HEADER_BYTES)).collect::<Result<_, _>>()?),
            9 => Array::Array((0..count).map(|_| self.array(depth + 1)).collect::<Result<_, _>>()?),
            10 => Array::U64(self.numbers(count, u64::from_le_bytes)?),
            11 => Array::I64(self.numbers(count, i64::from_le_bytes)?),
            12 => Array::F64(self.numbers(count, f64::from_le_bytes)?),
            _ => return Err(Problem::Damaged(format!("there is no value type {type_id}"))),
        })
    }

    fn tensor(&mut self) -> Result<TensorInfo, Problem> {
        let name = self.string(MAX_NAME_BYTES)?;
        let rank = self.u32()? as usize;
        if rank > MAX_RANK {
            let name = quoted(&name);
            return Err(Problem::Damaged(format!(
                "tensor {name} claims {rank} dimensions, and the limit is {MAX_RANK}"
            )));
        }
        let shape = self.numbers(rank, u64::from_le_bytes)?;
        let type_id = self.u32()?;
        let format = Format::from_id(type_id).ok_or_else(|| unknown_type(&name, type_id))?;
        let bytes = tensor_bytes(&name, &shape, format).map_err(Problem::Damaged)?;
        Ok(TensorInfo { name, shape, format, shard: 0, offset: self.number(u64::from_le_bytes)?, bytes })
    }
}

fn unknown_type(tensor: &str, type_id: u32) -> Problem {
    let kind = match OTHER_TYPES.iter().find(|(id, _)| *id == type_id) {
        Some((_, name)) => format!("the unsupported type {name} ({type_id})"),
        None => format!("the unknown type {type_id}"),
    };
    let known: Vec<_> = Format::ALL.iter().map(|format| format.name()).collect();
    Problem::TensorType(format!("tensor {} has {kind}; use a release made of {}", quoted(tensor), known.join(", ")))
}
