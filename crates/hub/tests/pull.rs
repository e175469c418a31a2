//! Downloads from a hub on loopback.

mod common;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use common::assert_fails;
use common::checkpoint::Checkpoint;
use common::mock_hub::{Fault, MockHub, sha256};
use cuesta_formats::Gguf;
use cuesta_hub::{Error, FileRole, Freshness, HubSettings, Keeper, Library, LocalModel, Name};

struct Machine {
    hub: MockHub,
    settings: HubSettings,
    folder: tempfile::TempDir,
}

fn noise(seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; 10_000];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

impl Machine {
    fn new(files: impl IntoIterator<Item = (impl Into<String>, Vec<u8>)>) -> Machine {
        let (hub, folder) = (MockHub::start(files), tempfile::tempdir().unwrap());
        let settings = HubSettings {
            endpoint: format!("{}/", hub.address),
            hub_cache: Some(folder.path().join("hub")),
            retry_pause: Duration::from_millis(1),
            ..HubSettings::new(folder.path().join("home"))
        };
        Machine { hub, settings, folder }
    }

    /// A hub whose one file meets `faults`.
    fn with_faults(faults: impl IntoIterator<Item = Fault>) -> Machine {
        let machine = Machine::new([("my model.gguf", noise(1))]);
        machine.hub.state().faults.extend(faults);
        machine
    }

    fn library(&self) -> Library {
        Library::new(self.settings.clone())
    }

    fn get(&self, name: &str, freshness: Freshness) -> Result<PathBuf, Error> {
        self.library().get(&Name::parse(name)?, None, freshness)
    }

    fn pull(&self) -> Result<PathBuf, Error> {
        self.get("owner/repo", Freshness::Latest)
    }

    #[track_caller]
    fn assert_pulls_from(&self, offsets: &[usize]) {
        assert_eq!(fs::read(self.pull().unwrap()).unwrap(), noise(1));
        assert_eq!(self.hub.take_offsets(), offsets);
    }

    fn cache_file(&self, path: &str, bytes: &[u8]) -> PathBuf {
        let path = self.settings.hub_cache.as_ref().unwrap().join("models--owner--repo").join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }
}

#[test]
fn releases_share_a_shard_and_then_resolve_without_the_hub() {
    let machine = Machine::new([
        ("A/m-A-00001-of-00002.gguf", noise(1)),
        ("A/m-A-00002-of-00002.gguf", noise(3)),
        ("B/m-B-00001-of-00002.gguf", noise(2)),
        ("B/m-B-00002-of-00002.gguf", noise(3)),
        ("README.md", noise(4)),
    ]);
    assert_fails(machine.pull(), &["several models", "m-A-00001", "m-B-00001"]);
    let first = machine.get("owner/repo:a", Freshness::Any).unwrap();
    let second = machine.get("owner/repo:b", Freshness::Any).unwrap();
    assert_eq!(fs::read(second.with_file_name("m-B-00002-of-00002.gguf")).unwrap(), noise(3));
    assert_eq!(machine.hub.take_offsets(), [0, 0, 0]);

    machine.hub.state().listings = 0;
    assert_eq!(machine.get("Owner/Repo:A", Freshness::Any).unwrap(), first);
    for model in machine.library().local() {
        assert_eq!(machine.get(&model.name, Freshness::Any).unwrap(), model.path);
    }
    assert_eq!((machine.library().local().len(), machine.hub.state().listings), (2, 0));
}

#[test]
fn a_new_commit_fetches_only_what_changed_and_an_outage_keeps_the_old_one() {
    let machine = Machine::with_faults([]);
    machine.assert_pulls_from(&[0]);
    machine.hub.state().commit = "b".repeat(40);
    machine.assert_pulls_from(&[]);
    machine.hub.state().commit = "c".repeat(40);
    machine.hub.state().files.insert("my model.gguf".into(), noise(2));
    assert_eq!(fs::read(machine.get("owner/repo", Freshness::Any).unwrap()).unwrap(), noise(1));
    machine.hub.state().listing_answer = Some((503, ""));
    machine.assert_pulls_from(&[]);
    machine.hub.state().listing_answer = None;
    assert_eq!(fs::read(machine.pull().unwrap()).unwrap(), noise(2));
}

#[test]
fn broken_connections_resume_for_as_long_as_each_gets_further() {
    let machine = Machine::with_faults([Fault::Status(429)].into_iter().chain(vec![Fault::CloseAfter(1000); 7]));
    machine.assert_pulls_from(&[0, 0, 1000, 2000, 3000, 4000, 5000, 6000, 7000]);
}

#[test]
fn a_rate_limit_is_waited_out_unless_it_is_too_long() {
    let began = std::time::Instant::now();
    Machine::with_faults([Fault::Page(429, "ratelimit: \"api\";r=0;t=1\r\n")]).assert_pulls_from(&[0, 0]);
    assert!(began.elapsed() >= Duration::from_secs(1));
    Machine::with_faults(vec![Fault::Status(429); 6]).assert_pulls_from(&[0; 7]);
    let machine = Machine::with_faults([Fault::Page(429, "retry-after: 86400\r\n")]);
    assert_fails(machine.pull(), &["86400 s", "HF_TOKEN", "resume"]);
}

#[test]
fn a_page_or_an_outage_costs_a_partial_download_nothing() {
    for fault in [Fault::Page(200, "content-type: text/html\r\n"), Fault::Page(200, ""), Fault::Status(502)] {
        let machine = Machine::with_faults([Fault::CloseAfter(4000)].into_iter().chain(vec![fault; 6]));
        machine.assert_pulls_from(&[&[0][..], &[4000; 7]].concat());
    }
}

#[test]
fn a_silent_connection_is_dropped_and_resumed() {
    let mut machine = Machine::with_faults([Fault::StallAfter(500)]);
    machine.settings.timeout = Duration::from_secs(1);
    assert_eq!(fs::read(machine.pull().unwrap()).unwrap(), noise(1));
    assert_eq!(machine.hub.take_offsets().last(), Some(&500));
}

#[test]
fn a_download_that_gives_up_is_not_listed_and_resumes_next_time() {
    let machine = Machine::with_faults([Fault::CloseAfter(4000)].into_iter().chain(vec![Fault::Status(500); 24]));
    assert_fails(machine.pull(), &["500", "my model.gguf", "resume"]);
    assert!(machine.library().local().is_empty());
    machine.hub.take_offsets();
    machine.assert_pulls_from(&[4000]);
}

#[test]
fn a_server_without_ranges_still_serves_and_one_that_sends_nothing_is_given_up() {
    Machine::with_faults([Fault::CloseAfter(4000), Fault::IgnoreRange]).assert_pulls_from(&[0, 4000]);
    assert_fails(Machine::with_faults(vec![Fault::CloseAfter(0); 9]).pull(), &["stopped at 0 B"]);
}

#[test]
fn wrong_bytes_never_get_the_files_name() {
    let machine = Machine::with_faults([Fault::Corrupt]);
    assert_fails(machine.pull(), &["my model.gguf", "hash"]);
    assert!(machine.library().local().is_empty());
    machine.hub.take_offsets();

    let partial = machine.settings.home.downloads().join(sha256(&noise(1))).with_extension("partial");
    fs::write(partial, &noise(2)[..300]).unwrap();
    machine.assert_pulls_from(&[300, 0]);
}

#[test]
fn verifying_repairs_a_file_that_was_damaged_later() {
    let machine = Machine::with_faults([]);
    let path = machine.pull().unwrap();
    fs::write(&path, noise(2)).unwrap();
    assert_eq!(fs::read(machine.get("owner/repo", Freshness::Verified).unwrap()).unwrap(), noise(1));
    fs::write(&path, b"cut").unwrap();
    assert_eq!(fs::read(machine.get("owner/repo", Freshness::Any).unwrap()).unwrap(), noise(1));
}

#[test]
fn the_token_follows_a_redirect_only_within_the_endpoint() {
    let storage = MockHub::start([("my model.gguf", noise(1))]);
    let faults = [Fault::CloseAfter(100), Fault::Redirect(String::new()), Fault::Redirect(storage.address.clone())];
    let mut machine = Machine::with_faults(faults);
    machine.settings.token = Some("secret".into());
    assert_eq!(fs::read(machine.pull().unwrap()).unwrap(), noise(1));
    let seen = |hub: &MockHub| hub.state().requests.iter().map(|x| x.authorization.clone()).collect::<Vec<_>>();
    assert_eq!(seen(&machine.hub), vec![Some("Bearer secret".to_owned()); 3]);
    assert_eq!((seen(&storage), storage.take_offsets()), (vec![None], vec![100]));
}

#[test]
fn refusals_and_bad_settings_name_their_fix() {
    assert_fails(Machine::with_faults([Fault::Status(401)]).pull(), &["401", "HF_TOKEN"]);
    assert_fails(Machine::with_faults(vec![Fault::Redirect(String::new()); 20]).pull(), &["more than 10 times"]);
    let mut machine = Machine::with_faults([]);
    assert_fails(machine.get("q2_0", Freshness::Any), &["has no match"]);
    for (answer, cause) in
        [((404, ""), "check the name"), ((200, "<html>"), "HF_ENDPOINT"), ((200, r#"{"sha":".."}"#), "commit id")]
    {
        machine.hub.state().listing_answer = Some(answer);
        assert_fails(machine.pull(), &[cause]);
    }
    machine.settings.token = Some("two\nlines".into());
    assert_fails(machine.pull(), &["HF_TOKEN"]);
    machine.settings.endpoint = "no scheme".into();
    assert_fails(machine.pull(), &["HF_ENDPOINT"]);
    machine.settings.offline = true;
    assert_fails(machine.pull(), &["HF_HUB_OFFLINE"]);
}

#[test]
fn a_listing_is_refused_before_any_file_is_fetched() {
    let machine = Machine::new([("../../escaped.gguf", noise(1))]);
    assert_fails(machine.pull(), &["unsafe file name", "escaped.gguf"]);

    let shard = |number| (format!("Q2_0/Qwen3.8-Flash-Next-GSQ-RCO-Q2_0-0000{number}-of-00002.gguf"), noise(number));
    machine.hub.state().files = [shard(1), shard(2)].into();
    assert_fails(machine.get("q2_0", Freshness::Any), &["published SHA-256"]);

    machine.hub.state().claimed_bytes = Some(u64::MAX);
    assert_fails(machine.pull(), &["free", "CUESTA_HOME"]);
    assert_eq!(machine.hub.take_offsets(), [0; 0]);
}

#[test]
fn simultaneous_pulls_download_once_and_a_wait_has_an_end() {
    let mut machine = Machine::with_faults([Fault::CloseAfter(10)]);
    std::thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(|| machine.pull().unwrap()))));
    machine.assert_pulls_from(&[0, 10]);

    let lock = fs::File::open(machine.settings.home.locks().join(sha256(&noise(1)))).unwrap();
    lock.lock().unwrap();
    machine.settings.lock_wait = Duration::ZERO;
    assert_fails(machine.pull(), &["another cuesta process", "my model.gguf"]);
}

#[test]
fn a_blob_in_the_hubs_cache_is_reused_if_it_is_sound() {
    for (cached, offsets) in [(noise(1), &[][..]), (noise(2), &[0])] {
        let machine = Machine::with_faults([]);
        let blob = machine.cache_file(&format!("blobs/{}", sha256(&noise(1))), &cached);
        machine.assert_pulls_from(offsets);
        assert_eq!(fs::read(blob).unwrap(), cached);
    }
}

#[test]
fn a_whole_snapshot_in_the_hubs_cache_works_offline() {
    let mut machine = Machine::with_faults([]);
    machine.settings.offline = true;
    machine.cache_file("refs/main", b"0123abcd");
    for (name, bytes) in (Checkpoint { shards: 2, ..Checkpoint::new() }).files().into_iter().rev() {
        assert_fails(machine.pull(), &["HF_HUB_OFFLINE"]);
        machine.cache_file(&format!("snapshots/0123abcd/{name}"), &bytes);
    }
    assert!(machine.pull().unwrap().ends_with("repo-Q8_0.gguf"));
}

#[test]
fn a_later_releases_listing_is_kept_and_its_download_is_shared() {
    let machine = Machine::with_faults([]);
    machine.assert_pulls_from(&[0]);
    let file = machine.pull().unwrap();
    let (listing, newer) = (file.parent().unwrap().with_extension("json"), r#"{"version": 2}"#);
    fs::write(&listing, newer).unwrap();
    machine.assert_pulls_from(&[]);
    let offline = Library::new(HubSettings { offline: true, ..machine.settings.clone() });
    assert_eq!(offline.get(&Name::parse("owner/repo").unwrap(), None, Freshness::Any).unwrap(), file);
    assert_eq!(fs::read_to_string(listing).unwrap(), newer);
}

#[test]
fn a_checkpoint_is_imported_and_an_unsupported_ones_weights_are_not_fetched() {
    let mut checkpoint = Checkpoint { shards: 3, ..Checkpoint::new() };
    let machine = Machine::new(checkpoint.files());
    let file = Gguf::open(&machine.get("owner/repo:F16", Freshness::Any).unwrap()).unwrap();
    assert_eq!(file.header().tensor("token_embd.weight").unwrap().format.name(), "F16");

    checkpoint.config["model_type"] = "llama".into();
    let machine = Machine::new(checkpoint.files());
    assert_fails(machine.pull(), &["config.json", "\"llama\" is not supported"]);
    assert_eq!(machine.hub.take_offsets(), [0]);
}

#[test]
fn downloaded_models_rank_by_catalog_then_size_with_the_starter_last() {
    let machine = Machine::new(Checkpoint::new().files());
    machine.get("starter", Freshness::Any).unwrap();
    machine.hub.state().files = [
        ("small.gguf".into(), b"small".to_vec()),
        ("large.gguf".into(), noise(1)),
        ("MTP/mtp-Qwen3.8-Flash-Next-Q8_0.gguf".into(), noise(2)),
    ]
    .into();
    let shard = |number| (format!("UD-IQ4_XS/Qwen3.8-Flash-Next-UD-IQ4_XS-0000{number}-of-00004.gguf"), noise(number));
    machine.hub.state().files.extend((1..=4).map(shard));
    for name in ["owner/repo:large", "owner/repo:small", "mtp-q8_0", "ud-iq4_xs"] {
        machine.get(name, Freshness::Any).unwrap();
    }
    let mut models = machine.library().local();
    models.retain(|model| model.role == FileRole::Model);
    models.sort_by_key(LocalModel::rank);
    let names: Vec<_> = models.iter().map(|model| &model.name).collect();
    assert_eq!(names, ["flash-next:ud-iq4_xs", "owner/repo:large.gguf", "owner/repo:small.gguf", "starter"]);
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

#[test]
fn a_header_on_the_hub_equals_the_files_own_whatever_the_connection_does() {
    let shards = [1, 2, 3].map(|number| format!("qwen-sharded-0000{number}-of-00003.gguf"));
    let machine = Machine::new(shards.iter().map(|name| (format!("Q/{name}"), fs::read(fixture(name)).unwrap())));
    let (name, own) = (Name::parse("owner/repo").unwrap(), Gguf::open(&fixture(&shards[0])).unwrap());
    for faults in [vec![], vec![Fault::CloseAfter(100), Fault::Status(500)], vec![Fault::IgnoreRange; 20]] {
        machine.hub.state().faults = faults.into();
        let header = machine.library().header(&name, None).unwrap();
        assert!(
            header.tensors() == own.header().tensors() && header.metadata().iter().eq(own.header().metadata().iter())
        );
    }
    assert!(machine.hub.state().requests.iter().all(|request| request.last.is_some_and(|last| last < 1 << 17)));
    assert!(!machine.settings.home.root().exists());
}

#[test]
fn a_checkpoint_on_the_hub_has_the_tensors_of_its_import() {
    let (machine, name) = (Machine::new(Checkpoint::new().files()), Name::parse("owner/repo:f16").unwrap());
    let layout = |header: &cuesta_formats::Header| {
        Vec::from_iter(header.tensors().iter().map(|own| (own.name.clone(), own.shape.clone(), own.format, own.bytes)))
    };
    let foreseen = layout(&machine.library().header(&name, None).unwrap());
    let imported = Gguf::open(&machine.get("owner/repo:f16", Freshness::Any).unwrap()).unwrap();
    assert_eq!(foreseen, layout(imported.header()));
}

#[test]
fn another_programs_copy_is_hashed_and_linked_and_outlives_ours() {
    let mut machine = Machine::new([("model.gguf", noise(1))]);
    let root = machine.folder.path().join("llama");
    let [wrong, right] = [("a_model.gguf", 2), ("b_model.gguf", 1)].map(|(name, seed)| (root.join(name), noise(seed)));
    [&wrong, &right].iter().for_each(|(path, bytes)| cuesta_system::disk::replace(path, bytes).unwrap());
    machine.settings.other_folders = vec![(Keeper::LlamaCpp, root)];
    machine.assert_pulls_from(&[]);
    machine.library().removal(&Name::parse("owner/repo").unwrap()).carry_out().unwrap();
    assert_eq!(machine.settings.home.models().read_dir().unwrap().count(), 0);
    assert!([wrong, right].iter().all(|(path, bytes)| fs::read(path).unwrap() == *bytes));
}

#[test]
fn a_shared_shard_counts_once_and_stays_until_its_last_release_goes() {
    let shard = |release, number, seed| (format!("m-{release}-0000{number}-of-00002.gguf"), noise(seed));
    for is_symbolic in [false, cfg!(unix)] {
        let machine = Machine::new([shard('A', 1, 1), shard('A', 2, 3), shard('B', 1, 2), shard('B', 2, 3)]);
        let [a, b] = ["owner/repo:a", "owner/repo:b"].map(|name| machine.get(name, Freshness::Any).unwrap());
        let (library, shared) = (machine.library(), b.with_file_name("m-B-00002-of-00002.gguf"));
        if is_symbolic {
            fs::remove_file(&shared).unwrap();
            #[cfg(unix)]
            std::os::unix::fs::symlink(a.with_file_name("m-A-00002-of-00002.gguf"), &shared).unwrap();
        }
        let notes = a.with_file_name("notes.txt");
        fs::write(&notes, "mine").unwrap();
        assert_eq!(library.disk_use().total(), 30_000);
        library.removal(&Name::Path(a.clone())).carry_out().unwrap();
        assert_eq!((a.exists(), library.disk_use().total(), fs::read(&shared).unwrap()), (false, 20_000, noise(3)));
        library.removal(&Name::parse("owner/repo:b").unwrap()).carry_out().unwrap();
        assert_eq!(
            (library.disk_use().total(), a.parent().unwrap().read_dir().unwrap().count(), notes.exists()),
            (0, 1, true)
        );
    }
}

#[test]
fn an_unfinished_download_is_listed_and_removed_and_a_forged_listing_deletes_nothing() {
    let machine = Machine::with_faults([Fault::CloseAfter(4000), Fault::Status(404)]);
    assert_fails(machine.pull(), &["404"]);
    let library = machine.library();
    let [unfinished] = &library.unfinished()[..] else { panic!("one download has begun") };
    assert_eq!((unfinished.done_bytes, unfinished.bytes, library.disk_use().unfinished), (4000, 10_000, 4000));

    let listing = machine.settings.home.models().join(format!("owner/repo/{}.json", "a".repeat(40)));
    let (sound, outside) = (fs::read_to_string(&listing).unwrap(), machine.folder.path().join("outside.gguf"));
    fs::write(&outside, noise(1)).unwrap();
    fs::create_dir_all(listing.with_extension("")).unwrap();
    fs::write(&listing, sound.replace("my model.gguf", "../../../../../outside.gguf")).unwrap();
    assert!(library.removal(&Name::parse("owner/repo").unwrap()).paths().is_empty());

    fs::write(&listing, sound).unwrap();
    library.removal(&Name::parse(&unfinished.name).unwrap()).carry_out().unwrap();
    assert!(library.unfinished().is_empty() && library.disk_use().total() == 0 && outside.exists());
}
