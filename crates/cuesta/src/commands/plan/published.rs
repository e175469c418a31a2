//! The headers of published releases, so that they can be planned before they are downloaded.

use cuesta_formats::{Format, Header, TensorInfo};
use cuesta_synthetic::Release as Layout;

/// The layers whose down experts have 8 bits in UD-Q4_K_XL. UD-IQ4_XS has as many; which they are changes no size.
const WIDE_DOWN_LAYERS: [usize; 5] = [2, 4, 30, 46, 47];
const WIDE_GATE_LAYER: usize = 2;

/// Where one of unsloth's releases differs from the other.
struct Mix {
    /// The usual format, and that of the wide layer.
    gate_and_up: [Format; 2],
    down: Format,
    output: Format,
}

const UD_Q4_K_XL: Mix = Mix { gate_and_up: [Format::Q4K, Format::Q5K], down: Format::Q5_1, output: Format::Q8_0 };
const UD_IQ4_XS: Mix = Mix { gate_and_up: [Format::Iq3S, Format::Iq4Xs], down: Format::Iq4Nl, output: Format::Q6K };

pub fn header(release: &cuesta_hub::Release) -> Option<Header> {
    match release.name.strip_prefix("flash-next:")? {
        "ud-q4_k_xl" | "ud-q4_k_xl-first" => Some(UD_Q4_K_XL.header()),
        "ud-iq4_xs-first" => Some(UD_IQ4_XS.header()),
        name => name.parse().ok().map(Layout::header),
    }
}

impl Mix {
    /// The same tensors as any release, in this one's formats.
    fn header(&self) -> Header {
        let (base, mut end) = (Layout::Q2_0.header(), 0);
        let convert = |tensor: &TensorInfo| {
            let format = self.format(tensor);
            let bytes = tensor.values() / format.block_values() as u64 * format.block_bytes() as u64;
            end += bytes;
            TensorInfo { format, shard: 0, offset: end - bytes, bytes, ..tensor.clone() }
        };
        Header::new(base.metadata().clone(), base.tensors().iter().map(convert).collect())
    }

    fn format(&self, tensor: &TensorInfo) -> Format {
        let name = tensor.name.as_str();
        let layer = name.split('.').nth(1).and_then(|layer| layer.parse().ok()).unwrap_or(usize::MAX);
        let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        match name {
            "output.weight" => self.output,
            "per_layer_token_embd.weight" => Format::Iq4Nl,
            _ if has(&["gate_exps", "up_exps"]) => self.gate_and_up[usize::from(layer == WIDE_GATE_LAYER)],
            _ if has(&["down_exps"]) && !WIDE_DOWN_LAYERS.contains(&layer) => self.down,
            _ if tensor.shape.len() == 1 || has(&["gate_inp", "inject", "alpha", "beta", "conv1d"]) => Format::F32,
            _ if has(&["indexer"]) => Format::Bf16,
            _ => Format::Q8_0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tensors_add_up_to_the_published_files_less_their_headers() {
        for name in ["q2_0", "iq3_s", "ud-q4_k_xl", "ud-q4_k_xl-first", "ud-iq4_xs-first"] {
            let release = cuesta_hub::Release::find(name).unwrap();
            let bytes: u64 = header(release).unwrap().tensors().iter().map(|tensor| tensor.bytes).sum();
            assert!((11_000_000..11_100_000).contains(&(release.bytes - bytes)), "{name}: {bytes}");
        }
    }
}
