//! Sorts, hashes and formats in a thread, until it is killed.
use std::collections::HashMap;

#[inline(never)]
fn labels(count: usize) -> Vec<String> {
    (0..count).map(|i| format!("item {}", i * 7919 % 1009)).collect()
}

#[inline(never)]
fn count_distinct(mut all: Vec<String>) -> usize {
    let mut counts = HashMap::new();
    all.sort();
    for each in all {
        *counts.entry(each).or_insert(0) += 1;
    }
    counts.len()
}

fn main() {
    let worker = std::thread::spawn(|| while count_distinct(labels(1000)) > 0 {});
    worker.join().unwrap();
}
