//! A cache of rows with a fixed size: a ring that overwrites its oldest row, and a chained hash index into it.

/// Slots are numbered from 1.
const NONE: u32 = 0;
/// A key, a link and a bucket.
const INDEX_BYTES: usize = 16;

/// It takes RAM only as it fills.
pub struct RowCache {
    row_bytes: usize,
    capacity: usize,
    /// The first slot of each chain.
    buckets: Vec<u32>,
    /// For each slot, the next one of its chain.
    links: Vec<u32>,
    keys: Vec<u64>,
    rows: Vec<u8>,
    /// The slot that was filled last.
    newest: usize,
}

impl RowCache {
    pub fn new(row_bytes: usize, bytes: usize) -> RowCache {
        let capacity = (bytes / (row_bytes + INDEX_BYTES)).max(1);
        let (buckets, links, keys, rows) = Default::default();
        RowCache { row_bytes, capacity, buckets, links, keys, rows, newest: 0 }
    }

    /// A row that was inserted or kept stays until at least this many others have been.
    pub fn lifetime(&self) -> usize {
        self.capacity / 4 * 3
    }

    pub fn is_empty(&self) -> bool {
        self.buckets.is_empty()
    }

    pub fn clear(&mut self) {
        (self.buckets, self.links, self.keys, self.rows, self.newest) = Default::default();
    }

    fn bucket(&self, key: u64) -> usize {
        let hash = (key ^ key >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        ((hash * self.capacity as u64) >> 32) as usize
    }

    fn chain(&self, key: u64) -> impl Iterator<Item = usize> {
        let slot = |link: u32| (link != NONE).then_some(link as usize);
        std::iter::successors(self.buckets.get(self.bucket(key)).copied().and_then(slot), move |&before| {
            slot(self.links[before])
        })
    }

    fn find(&self, key: u64) -> Option<usize> {
        self.chain(key).find(|&slot| self.keys[slot] == key)
    }

    /// Fills `out` if the row is here.
    pub fn read(&self, key: u64, out: &mut [u8]) -> bool {
        let slot = self.find(key).filter(|_| out.len() <= self.row_bytes);
        slot.inspect(|slot| out.copy_from_slice(&self.rows[slot * self.row_bytes..][..out.len()])).is_some()
    }

    /// Whether the row is here. If it is too old for a whole [`RowCache::lifetime`], it moves to the ring's head.
    pub fn keep(&mut self, key: u64) -> bool {
        let Some(slot) = self.find(key) else { return false };
        let age = (self.newest + self.capacity - slot) % self.capacity;
        if age + self.lifetime() >= self.capacity {
            self.unlink(slot);
            let head = self.claim(key);
            self.rows.copy_within(slot * self.row_bytes..(slot + 1) * self.row_bytes, head * self.row_bytes);
        }
        true
    }

    pub fn insert(&mut self, key: u64, row: &[u8]) {
        if row.len() <= self.row_bytes && !self.keep(key) {
            let head = self.claim(key);
            self.rows[head * self.row_bytes..][..row.len()].copy_from_slice(row);
        }
    }

    /// Takes the oldest slot for a key that is not in the index.
    fn claim(&mut self, key: u64) -> usize {
        let slot = self.newest % self.capacity + 1;
        if self.is_empty() {
            self.buckets = vec![NONE; self.capacity];
            self.links.reserve_exact(self.capacity + 1);
            self.keys.reserve_exact(self.capacity + 1);
            self.rows.reserve_exact((self.capacity + 1) * self.row_bytes);
        }
        if slot < self.keys.len() {
            self.unlink(slot);
        } else {
            self.links.resize(slot + 1, NONE);
            self.keys.resize(slot + 1, 0);
            self.rows.resize((slot + 1) * self.row_bytes, 0);
        }
        let bucket = self.bucket(key);
        (self.keys[slot], self.links[slot]) = (key, self.buckets[bucket]);
        self.buckets[bucket] = slot as u32;
        self.newest = slot;
        slot
    }

    /// Does nothing if the slot is in no chain, as after its row has moved.
    fn unlink(&mut self, slot: usize) {
        let (key, next) = (self.keys[slot], self.links[slot]);
        let (bucket, before) = (self.bucket(key), self.chain(key).find(|&before| self.links[before] as usize == slot));
        match before {
            Some(before) => self.links[before] = next,
            None if self.buckets[bucket] as usize == slot => self.buckets[bucket] = next,
            None => {}
        }
    }
}

#[test]
fn a_row_keeps_its_bytes_for_its_lifetime_and_the_cache_its_size() {
    let (mut cache, mut random) = (RowCache::new(8, 64 * (8 + INDEX_BYTES)), fastrand::Rng::with_seed(1));
    let row = |key: u64| (!key).to_le_bytes();
    let mut touched = Vec::new();
    for _ in 0..5000 {
        let key = if random.bool() { random.u64(..30) } else { random.u64(..300) };
        if random.u32(..1000) == 0 {
            cache.clear();
            touched.clear();
        }
        if !cache.keep(key) {
            cache.insert(key, &row(key));
        }
        touched.push(key);
        let holds = |key: u64| {
            let mut out = [0; 8];
            cache.read(key, &mut out).then(|| assert_eq!(out, row(key))).is_some()
        };
        assert!(touched.iter().rev().take(cache.lifetime() + 1).all(|&key| holds(key)));
        assert!((0..300).filter(|&key| holds(key)).count() <= touched.len().min(64));
    }
}
