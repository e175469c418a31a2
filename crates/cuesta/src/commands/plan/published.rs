//! The headers of published releases, so that they can be planned before they are downloaded.

use cuesta_formats::Header;
use cuesta_synthetic::Release as Layout;

pub fn header(release: &cuesta_hub::Release) -> Option<Header> {
    match release.name.strip_prefix("flash-next:")? {
        // Its second upload has other formats, of which not all are known.
        "ud-iq4_xs" => None,
        name => name.trim_end_matches("-first").parse().ok().map(Layout::header),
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
