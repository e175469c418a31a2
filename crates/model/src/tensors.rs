//! Finds tensors by name, checks their shapes and types, and notices those that nothing asked for.

use std::collections::{BTreeSet, HashSet};

use cuesta_formats::{Format, Header, TensorInfo};

use crate::{ExpertWeights, ModelError, Scale, Weights};

/// A matrix that may be stored as some rows of a fused tensor: its name alone, and its rows.
pub(crate) type TensorPart<'a> = (&'a str, usize);

pub(crate) struct Tensors<'a> {
    header: &'a Header,
    claimed: HashSet<&'a str>,
    /// Put before every name: `blk.N.` inside a layer.
    prefix: String,
}

pub(crate) fn tensor_error(name: &str, problem: impl Into<String>) -> ModelError {
    ModelError::Tensor { name: name.to_owned(), problem: problem.into() }
}

impl<'a> Tensors<'a> {
    pub fn new(header: &'a Header) -> Self {
        Tensors { header, claimed: HashSet::new(), prefix: String::new() }
    }

    /// Looks up later names inside this layer, or outside all layers.
    pub fn scope(&mut self, layer: Option<usize>) {
        self.prefix = layer.map_or_else(String::new, |layer| format!("blk.{layer}."));
    }

    /// The stored name. Most end in `.weight`, which callers leave out.
    fn full_name(&self, name: &str) -> String {
        let complete = matches!(name, "ssm_a" | "ssm_dt")
            || [".bias", ".scale", ".input_scale", ".weight.1"].iter().any(|end| name.ends_with(end));
        format!("{}{name}{}", self.prefix, if complete { "" } else { ".weight" })
    }

    pub fn has(&self, name: &str) -> bool {
        self.header.tensor(&self.full_name(name)).is_some()
    }

    /// Whether any layer has such a tensor.
    pub fn any_ends_with(&self, end: &str) -> bool {
        self.header.tensors().iter().any(|tensor| tensor.name.ends_with(end))
    }

    /// Accepts a tensor that the program does not read, and says whether it was there.
    pub fn skip(&mut self, name: &str) -> bool {
        self.claim(name).is_ok()
    }

    fn claim(&mut self, name: &str) -> Result<&'a TensorInfo, ModelError> {
        let name = self.full_name(name);
        let tensor = self.header.tensor(&name).ok_or_else(|| tensor_error(&name, "is missing"))?;
        self.claimed.insert(&tensor.name);
        Ok(tensor)
    }

    /// A matrix of `rows` rows of `columns` values, with its scale if it has one.
    pub fn matrix(&mut self, name: &str, columns: usize, rows: usize) -> Result<Weights, ModelError> {
        let weights = self.unscaled_matrix(name, columns, rows)?;
        Ok(Weights { scale: self.scale(name, 1)?, ..weights })
    }

    fn scale(&mut self, name: &str, count: usize) -> Result<Option<Box<Scale>>, ModelError> {
        // That one calibrates 4-bit activations, and these have 8 bits.
        self.skip(&format!("{name}.input_scale"));
        let name = format!("{name}.scale");
        let tensor = self.has(&name).then(|| self.vector(&name, count)).transpose()?;
        Ok(tensor.map(|tensor| Box::new(Scale { tensor, values: Vec::new() })))
    }

    /// For an operation that takes no scale. One in the file stays unclaimed, and so is refused.
    pub fn unscaled_matrix(&mut self, name: &str, columns: usize, rows: usize) -> Result<Weights, ModelError> {
        let tensor = self.claim(name)?;
        check_shape(tensor, &[columns, rows])?;
        self_contained(rows_of(tensor, columns, rows)?)
    }

    /// A matrix whose row count no key gives.
    pub fn table(&mut self, name: &str, columns: usize) -> Result<Weights, ModelError> {
        let tensor = self.claim(name)?;
        let rows = tensor.shape.get(1).map_or(1, |&rows| rows as usize).max(1);
        check_shape(tensor, &[columns, rows])?;
        rows_of(tensor, columns, rows)
    }

    /// A matrix of plain floats, such as a convolution's taps.
    pub fn floats(&mut self, name: &str, columns: usize, rows: usize) -> Result<Weights, ModelError> {
        let weights = self.unscaled_matrix(name, columns, rows)?;
        if !weights.format.is_float() {
            return Err(tensor_error(&weights.name, format!("is {}, not F32, F16 or BF16", weights.format)));
        }
        Ok(weights)
    }

    /// A convolution's kernels, each as one row.
    pub fn convolution(&mut self, name: &str, shape: [usize; 4]) -> Result<Weights, ModelError> {
        let tensor = self.claim(name)?;
        check_shape(tensor, &shape)?;
        self_contained(rows_of(tensor, shape[..3].iter().product(), shape[3])?)
    }

    pub fn vector(&mut self, name: &str, values: usize) -> Result<Weights, ModelError> {
        self.floats(name, values, 1)
    }

    /// One vector for each stream, joined. Files store it flat or as a matrix.
    pub fn stream_vector(&mut self, name: &str, width: usize, streams: usize) -> Result<Weights, ModelError> {
        if self.claim(name)?.shape.first() != Some(&(width as u64)) {
            return self.vector(name, width * streams);
        }
        Ok(Weights { columns: width * streams, rows: 1, ..self.floats(name, width, streams)? })
    }

    /// Matrices stored apart, or one after another as the tensor `fused`.
    pub fn matrices<const N: usize>(
        &mut self,
        fused: &str,
        columns: usize,
        parts: [TensorPart<'_>; N],
    ) -> Result<[Weights; N], ModelError> {
        let mut found = Vec::with_capacity(N);
        if self.has(fused) {
            let whole = self.matrix(fused, columns, parts.iter().map(|part| part.1).sum())?;
            let mut first_row = 0;
            for (name, rows) in parts {
                found.push(self.part(&whole, name, first_row, rows)?);
                first_row += rows;
            }
        } else {
            for (name, rows) in parts {
                found.push(self.matrix(name, columns, rows)?);
            }
        }
        Ok(std::array::from_fn(|index| found[index].clone()))
    }

    fn part(&self, whole: &Weights, name: &str, first_row: usize, rows: usize) -> Result<Weights, ModelError> {
        if self.has(name) {
            return Err(tensor_error(&self.full_name(name), format!("is stored twice: alone and in {}", whole.name)));
        }
        let offset = whole.offset + (first_row * whole.row_bytes()) as u64;
        Ok(Weights { name: self.full_name(name), rows, offset, ..whole.clone() })
    }

    /// The gate, up and down matrices of `count` experts.
    pub fn experts(&mut self, width: usize, hidden: usize, count: usize) -> Result<[ExpertWeights; 3], ModelError> {
        let down = self.stack("ffn_down_exps", hidden, width, count)?;
        if !self.has("ffn_gate_up_exps") {
            let gate = self.stack("ffn_gate_exps", width, hidden, count)?;
            return Ok([gate, self.stack("ffn_up_exps", width, hidden, count)?, down]);
        }
        let ExpertWeights { first, stride } = self.stack("ffn_gate_up_exps", width, 2 * hidden, count)?;
        let gate = ExpertWeights { first: self.part(&first, "ffn_gate_exps", 0, hidden)?, stride };
        let up = ExpertWeights { first: self.part(&first, "ffn_up_exps", hidden, hidden)?, stride };
        Ok([gate, up, down])
    }

    fn stack(&mut self, name: &str, columns: usize, rows: usize, count: usize) -> Result<ExpertWeights, ModelError> {
        let tensor = self.claim(name)?;
        check_shape(tensor, &[columns, rows, count])?;
        let first = Weights { scale: self.scale(name, count)?, ..self_contained(rows_of(tensor, columns, rows)?)? };
        Ok(ExpertWeights { stride: first.byte_len() as u64, first })
    }

    /// Accepts the tensors of [`unused_parts`].
    pub fn skip_bundled(&mut self) {
        let names = self.header.tensors().iter().map(|tensor| tensor.name.as_str());
        self.claimed.extend(names.filter(|name| bundled_part(name).is_some()));
    }

    /// Refuses any tensor that was not asked for, unless its layer, or its lying outside all layers, is `skipped`.
    pub fn finish(&self, skipped: impl Fn(Option<usize>) -> bool) -> Result<(), ModelError> {
        let is_skipped = |name: &str| skipped(layer_of(name));
        let mut names = self.header.tensors().iter().map(|tensor| tensor.name.as_str());
        match names.find(|name| !self.claimed.contains(name) && !is_skipped(name)) {
            Some(name) => Err(tensor_error(name, "is no part of this architecture")),
            None => Ok(()),
        }
    }
}

/// Ollama keeps these in the model's file, under names and in layouts of its own.
fn bundled_part(name: &str) -> Option<&'static str> {
    match name.split_once('.')?.0 {
        "v" | "mm" => Some("the vision encoder in the model's file has Ollama's layout and is not used; give --mmproj"),
        "mtp" => Some("the draft layer in the model's file has Ollama's layout and is not used; give --mtp"),
        _ => None,
    }
}

/// A line for the log about each part of a model's file that no program reads.
pub fn unused_parts(header: &Header) -> BTreeSet<&'static str> {
    header.tensors().iter().filter_map(|tensor| bundled_part(&tensor.name)).collect()
}

pub fn is_expert_tensor(name: &str) -> bool {
    name.ends_with("_exps.weight")
}

pub fn is_ngram_tensor(name: &str) -> bool {
    name.starts_with("per_layer_token_embd.") || name.starts_with("ple_ngram_embd.")
}

/// The bytes of all routed experts in a file.
pub fn expert_bytes(header: &Header) -> u64 {
    header.tensors().iter().filter(|tensor| is_expert_tensor(&tensor.name)).map(|tensor| tensor.bytes).sum()
}

/// The `N` of a name that starts with `blk.N.`.
pub(crate) fn layer_of(name: &str) -> Option<usize> {
    name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok()
}

/// Refuses FP8, whose values mean nothing without a scale that only the n-gram table has.
pub(crate) fn self_contained(weights: Weights) -> Result<Weights, ModelError> {
    if weights.format == Format::Fp8 {
        return Err(tensor_error(&weights.name, "is FP8, which only the n-gram table may be"));
    }
    Ok(weights)
}

/// Compares shapes, ignoring trailing dimensions of 1.
fn check_shape(tensor: &TensorInfo, expected: &[usize]) -> Result<(), ModelError> {
    let agree = |axis| tensor.shape.get(axis).copied().unwrap_or(1) == expected.get(axis).map_or(1, |&n| n as u64);
    if (0..tensor.shape.len().max(expected.len())).all(agree) {
        return Ok(());
    }
    Err(tensor_error(&tensor.name, format!("has shape {:?}, but the metadata implies {expected:?}", tensor.shape)))
}

fn rows_of(tensor: &TensorInfo, columns: usize, rows: usize) -> Result<Weights, ModelError> {
    let format = tensor.format;
    if !columns.is_multiple_of(format.block_values()) {
        let problem = format!("has rows of {columns} values, but {format} blocks hold {}", format.block_values());
        return Err(tensor_error(&tensor.name, problem));
    }
    let TensorInfo { shard, offset, .. } = *tensor;
    Ok(Weights { name: tensor.name.clone(), format, columns, rows, shard, offset, scale: None })
}
