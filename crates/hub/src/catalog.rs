//! The published files that have short names.

/// What a release is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FileRole {
    /// A language model that can be run.
    Model,
    /// A draft layer for a model.
    Draft,
    /// An image encoder for a model.
    Vision,
}

impl FileRole {
    /// Those that go with a model.
    pub const COMPANIONS: [FileRole; 2] = [FileRole::Draft, FileRole::Vision];
}

impl std::fmt::Display for FileRole {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A published model or sidecar.
#[derive(Debug, PartialEq, Eq)]
pub struct CatalogEntry {
    /// The short name.
    pub name: &'static str,
    /// Shorter names still.
    pub aliases: &'static [&'static str],
    /// What it is for.
    pub role: FileRole,
    /// `owner/repo` on the hub.
    pub repo: &'static str,
    /// A commit or a branch.
    pub revision: &'static str,
    /// The file, or the first shard; `None` for a checkpoint.
    pub file: Option<&'static str>,
    /// Each shard's SHA-256, where the revision is a commit whose hashes are known.
    pub sha256: &'static [&'static str],
    /// Bytes to download.
    pub bytes: u64,
}

impl CatalogEntry {
    /// The release with this name or alias, in any letter case.
    pub fn find(name: &str) -> Option<&'static CatalogEntry> {
        RELEASES
            .iter()
            .find(|release| release.aliases.iter().chain([&release.name]).any(|x| x.eq_ignore_ascii_case(name)))
    }

    /// The small model to begin with.
    pub fn starter() -> &'static CatalogEntry {
        CatalogEntry::find("starter").expect("the starter is listed")
    }

    /// The sidecars with this role that fit a model, the smallest first.
    pub fn companions(&self, role: FileRole) -> impl Iterator<Item = &'static CatalogEntry> + use<> {
        let family = |entry: &CatalogEntry| entry.name.split(':').next();
        let fits = |other: &&CatalogEntry| other.role == role && family(other) == family(self);
        let mut all: Vec<_> = RELEASES.iter().filter(fits).filter(|_| self.role == FileRole::Model).collect();
        all.sort_by_key(|other| other.bytes);
        all.into_iter()
    }
}

const ISTA: (&str, &str) = ("ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF", "ed59f92082b1e93c0e96d60a8b11aab089b52f09");
const ISTA_CODER: (&str, &str) =
    ("ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-Coder-GGUF", "5348543e0147355ac9cbcb031184a3546350988e");
const UNSLOTH: &str = "unsloth/Qwen3.8-Flash-Next-GGUF";
const UNSLOTH_FIRST_UPLOAD: &str = "38bb39ee97821de2c9009abb7e93950eec396e66";
const QWEN36: (&str, &str) = ("unsloth/Qwen3.6-35B-A3B-MTP-GGUF", "5bc3e238d916f48a861bac2f8a1990a0e9b7e98d");
const TABLE_BYTES: u64 = 28_800_138_432;
const TABLE_SHA256: &str = "316b46f3a2dbd68c900f43136ab9449f9dcc3725dfd8c794847c204bc161e113";

macro_rules! ista {
    ($name:literal, $source:ident, $quant:literal, $bytes:literal, $sha256:literal) => {
        CatalogEntry {
            name: concat!("flash-next:", $name),
            aliases: &[$name, concat!("qwen3.8-flash-next:", $name)],
            role: FileRole::Model,
            repo: $source.0,
            revision: $source.1,
            file: Some(concat!($quant, "/Qwen3.8-Flash-Next-GSQ-RCO-", $quant, "-00001-of-00002.gguf")),
            sha256: &[$sha256, TABLE_SHA256],
            bytes: $bytes + TABLE_BYTES,
        }
    };
}

macro_rules! unsloth {
    ($name:literal, $revision:expr, $quant:literal, $shards:literal, $bytes:expr) => {
        CatalogEntry {
            name: concat!("flash-next:", $name),
            aliases: &[$name, concat!("qwen3.8-flash-next:", $name)],
            role: FileRole::Model,
            repo: UNSLOTH,
            revision: $revision,
            file: Some(concat!($quant, "/Qwen3.8-Flash-Next-", $quant, "-00001-of-0000", $shards, ".gguf")),
            sha256: &[],
            bytes: $bytes,
        }
    };
}

macro_rules! qwen36 {
    ($name:literal $(| $alias:literal)?, $quant:literal, $bytes:literal, $sha256:literal) => {
        CatalogEntry {
            name: concat!("qwen3.6:", $name),
            aliases: &[concat!("qwen3.6-35b-a3b:", $name) $(, $alias)?],
            role: FileRole::Model,
            repo: QWEN36.0,
            revision: QWEN36.1,
            file: Some(concat!("Qwen3.6-35B-A3B-", $quant, ".gguf")),
            sha256: &[$sha256],
            bytes: $bytes,
        }
    };
}

macro_rules! draft {
    ($name:literal, $suffix:literal, $bytes:literal) => {
        CatalogEntry {
            name: concat!("flash-next:", $name),
            aliases: &[$name, concat!("qwen3.8-flash-next:", $name)],
            role: FileRole::Draft,
            repo: UNSLOTH,
            revision: "main",
            file: Some(concat!("MTP/mtp-Qwen3.8-Flash-Next-", $suffix, ".gguf")),
            sha256: &[],
            bytes: $bytes,
        }
    };
}

/// Every release. Models come first, in order of preference: the larger model, then more bits a weight.
#[rustfmt::skip]
pub static RELEASES: &[CatalogEntry] = &[
    unsloth!("ud-q4_k_xl", "main", "UD-Q4_K_XL", 4, 10_946_618 + 49_720_539_552 + 32_803_030_176 + TABLE_BYTES),
    unsloth!("ud-q4_k_xl-first", UNSLOTH_FIRST_UPLOAD, "UD-Q4_K_XL", 4,
        10_946_624 + 49_859_583_136 + 49_376_141_504 + 12_087_983_520),
    unsloth!("ud-iq4_xs", "main", "UD-IQ4_XS", 4, 10_946_618 + 49_604_491_008 + 15_256_783_680 + TABLE_BYTES),
    unsloth!("ud-iq4_xs-first", UNSLOTH_FIRST_UPLOAD, "UD-IQ4_XS", 3, 10_946_624 + 49_835_229_856 + 43_836_407_744),
    ista!("iq3_s", ISTA, "IQ3_S", 54_817_524_224, "4c1eb2ceb4915e1192f4f386021897bde56a97f40a0bb78bb86465e0f7d2aca3"),
    ista!("iq3_xxs", ISTA, "IQ3_XXS", 47_039_860_096,
        "219ea929900dfa9ef091f3aa473fdba6874b65fcb36526d7d851ac9e95856d15"),
    ista!("iq2_xs", ISTA, "IQ2_XS", 39_225_954_592, "92cee27ae5bbadcd732416a0f7a7f0acc092399dbbe8f5a5efa707c2ec0a49d7"),
    ista!("q2_0", ISTA, "Q2_0", 37_623_740_192, "69820c02ec7d0b45ef2ebb19d6620299db749fe2aded7f39f93c6b88b199b720"),
    ista!("coder", ISTA_CODER, "IQ1_M", 29_608_446_496,
        "e11083ba855e7666b48ea3f2db6a9c3a20c18751a012cc24f948de91b7087fad"),
    CatalogEntry {
        name: "qwen3-coder-next",
        aliases: &[],
        role: FileRole::Model,
        repo: "unsloth/Qwen3-Coder-Next-GGUF",
        revision: "ce09c67b53bc8739eef83fe67b2f5d293c270632",
        file: Some("Qwen3-Coder-Next-Q4_K_M.gguf"),
        sha256: &["9e6032d2f3b50a60f17ce8bf5a1d85c71af9b53b89c7978020ae7c660f29b090"],
        bytes: 48_528_320_544,
    },
    qwen36!("ud-q4_k_xl" | "qwen3.6", "UD-Q4_K_XL", 22_853_663_008,
        "55983c5a75a1ab969824077b3bb3de4146e82a9234072b48ad4e8f92ad3fe9f1"),
    qwen36!("ud-iq4_xs", "UD-IQ4_XS", 18_209_036_576,
        "df27a780435b7b45c2597536112ea3cb091f8544c3d0c3318d9f4258b31f7adf"),
    qwen36!("ud-iq3_xxs", "UD-IQ3_XXS", 14_069_266_720,
        "36f9ec0e4c775f6efd3a61c1ea76f0875128469c3d012e3d9e2495a90e7a7150"),
    CatalogEntry {
        name: "qwen3-coder-30b",
        aliases: &["qwen3-coder-30b-a3b"],
        role: FileRole::Model,
        repo: "unsloth/Qwen3-Coder-30B-A3B-Instruct-GGUF",
        revision: "b17cb02dd882d5b6ab62fc777ad2995f19668350",
        file: Some("Qwen3-Coder-30B-A3B-Instruct-Q4_K_M.gguf"),
        sha256: &["fadc3e5f8d42bf7e894a785b05082e47daee4df26680389817e2093056f088ad"],
        bytes: 18_556_689_568,
    },
    CatalogEntry {
        name: "starter",
        aliases: &["granite", "granite-3.1-1b-a400m-instruct"],
        role: FileRole::Model,
        repo: "ibm-granite/granite-3.1-1b-a400m-instruct",
        revision: "main",
        file: None,
        sha256: &[],
        bytes: 2_672_767_995,
    },
    draft!("mtp-q4_k_m", "Q4_K_M", 2_786_204_800),
    draft!("mtp-q8_0", "Q8_0", 4_137_429_120),
    draft!("mtp-bf16", "BF16", 7_770_760_320),
    draft!("mtp-shared-q4_k_m", "shared-Q4_K_M", 1_907_151_936),
    draft!("mtp-shared-q8_0", "shared-Q8_0", 2_786_568_256),
    draft!("mtp-shared-bf16", "shared-BF16", 5_227_963_456),
    CatalogEntry {
        name: "flash-next:mmproj",
        aliases: &["mmproj", "qwen3.8-flash-next:mmproj"],
        role: FileRole::Vision,
        repo: ISTA.0,
        revision: ISTA.1,
        file: Some("mmproj-Qwen3.8-Flash-Next-BF16.gguf"),
        sha256: &[],
        bytes: 907_543_008,
    },
    CatalogEntry {
        name: "qwen3.6:mmproj",
        aliases: &["qwen3.6-35b-a3b:mmproj"],
        role: FileRole::Vision,
        repo: QWEN36.0,
        revision: QWEN36.1,
        file: Some("mmproj-BF16.gguf"),
        sha256: &["da63cb47a76763c712393f8a017070188a304fa39f8aeea6edc629ed7b975cfa"],
        bytes: 902_822_528,
    },
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_and_alias_finds_its_own_release() {
        for release in RELEASES {
            for name in release.aliases.iter().chain([&release.name]) {
                assert_eq!(CatalogEntry::find(&name.to_uppercase()), Some(release));
            }
        }
    }

    #[test]
    fn each_model_comes_with_the_smallest_sidecars_of_its_family() {
        let first = |model| {
            let model = CatalogEntry::find(model).unwrap();
            FileRole::COMPANIONS.map(|role| model.companions(role).next().map_or("", |other| other.name))
        };
        assert_eq!(first("coder"), ["flash-next:mtp-shared-q4_k_m", "flash-next:mmproj"]);
        assert_eq!(first("qwen3.6:ud-iq4_xs"), ["", "qwen3.6:mmproj"]);
        assert_eq!([first("starter"), first("mmproj")], [["", ""]; 2]);
    }
}
