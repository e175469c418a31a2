//! A hub on loopback, and a tiny checkpoint.

#![allow(dead_code, reason = "each test file uses its own part")]

pub mod checkpoint;
pub mod mock_hub;

#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(result: Result<T, cuesta_hub::Error>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{words:?} are not all in: {message}");
}
