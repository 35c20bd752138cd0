//! Seeds the corpus of a fuzz target. The targets' bodies are in each crate's `fuzz` module.

/// Writes valid inputs to the directory `$CAIRN_FUZZ_CORPUS`, before libFuzzer reads it.
pub fn sow(seeds: Vec<Vec<u8>>) {
    let Some(corpus) = std::env::var_os("CAIRN_FUZZ_CORPUS") else { return };
    for (nth, seed) in seeds.iter().enumerate() {
        let path = std::path::Path::new(&corpus).join(format!("seed-{nth}"));
        std::fs::write(path, seed).expect("the corpus is writable");
    }
}
