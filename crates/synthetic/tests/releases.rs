//! The layouts add up to the published files.

use cuesta_synthetic::Release;

#[test]
fn shards_have_their_published_sizes() {
    for (release, first_shard, experts) in
        [(Release::Q2_0, 37_623_740_192, 33_973_862_400), (Release::Iq3S, 54_817_524_224, 50_292_326_400)]
    {
        let header = release.header();
        let end = |shard| header.tensors().iter().filter(|t| t.shard == shard).map(|t| t.offset + t.bytes).max();
        let routed = header.tensors().iter().filter(|tensor| tensor.name.contains("_exps"));
        assert_eq!(header.tensors().len(), 1224);
        assert_eq!([end(0), end(1)], [Some(first_shard), Some(28_800_138_432)]);
        assert_eq!(routed.map(|tensor| tensor.bytes).sum::<u64>(), experts);
    }
}

#[test]
fn qwen36_has_its_published_size() {
    let header = Release::Qwen36.header();
    let draft_layer = header.tensors().iter().filter(|tensor| tensor.name.starts_with("blk.40."));
    assert_eq!(header.tensors().len(), 753);
    assert_eq!(header.tensors().last().map(|tensor| tensor.offset + tensor.bytes), Some(22_853_663_008));
    assert_eq!(draft_layer.map(|tensor| tensor.bytes).sum::<u64>(), 528_857_088);
}

#[test]
fn names_parse_in_any_case() {
    assert_eq!(["Q2_0", "iq3_s", "UD-IQ4_XS", "ud-q4_k_xl", "Qwen3.6"].map(str::parse), Release::ALL.map(Ok));
    assert!("q4".parse::<Release>().is_err());
}
