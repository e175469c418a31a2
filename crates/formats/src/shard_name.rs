//! The names of a split model's files: `<stem>-00001-of-00003.gguf`.

/// A shard's file name, or a path that ends in one, taken apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShardName<'a> {
    /// All that comes before the numbers.
    pub stem: &'a str,
    /// Which shard, from 0.
    pub index: usize,
    /// Shards in the set.
    pub count: usize,
    /// `-of-` and `.gguf` in the letter case that the name has.
    spelling: (&'a str, &'a str),
}

impl<'a> ShardName<'a> {
    /// `None` unless `name` follows the pattern.
    pub fn parse(name: &'a str) -> Option<Self> {
        let (stem, tail) = name.split_at_checked(name.len().checked_sub("-00001-of-00002.gguf".len())?)?;
        let number = |digits: &str| digits.parse::<usize>().ok().filter(|_| digits.bytes().all(|b| b.is_ascii_digit()));
        let (index, count) = (number(tail.get(1..6)?)?.checked_sub(1)?, number(tail.get(10..15)?)?);
        let spelling = (tail.get(6..10)?, tail.get(15..)?);
        let well_formed = tail.starts_with('-')
            && spelling.0.eq_ignore_ascii_case("-of-")
            && spelling.1.eq_ignore_ascii_case(".gguf");
        (well_formed && index < count).then_some(ShardName { stem, index, count, spelling })
    }

    /// The name of shard `index` of the same set.
    pub fn sibling(&self, index: usize) -> String {
        format!("{}-{:05}{}{:05}{}", self.stem, index + 1, self.spelling.0, self.count, self.spelling.1)
    }
}
