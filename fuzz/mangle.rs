//! Runs a fuzz target as a property test, on valid inputs with seeded damage. Each crate that has a
//! target includes this file.

/// `target` returns whether it accepted its input. It must accept some damaged inputs, but not all.
pub fn exercise(seeds: &[Vec<u8>], rounds: usize, target: fn(&[u8]) -> bool) {
    assert!(seeds.iter().all(|seed| target(seed)), "a seed is not valid");
    let (mut rng, mut accepted) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..rounds {
        let mut input = seeds[rng.usize(..seeds.len())].clone();
        for _ in 0..rng.u8(1..4) {
            let at = rng.usize(..input.len());
            let end = input.len().min(at + rng.usize(1..9));
            match rng.u8(..8) {
                0 => input.truncate(at + 1),
                1 => drop(input.splice(at..at, input[at..end].to_vec())),
                2 => input[at..end].fill(if rng.bool() { 0 } else { 0xff }),
                3 | 4 => input[at] ^= 1 << rng.u8(..8),
                _ => input[at] = rng.u8(..),
            }
        }
        accepted += usize::from(target(&input));
    }
    assert!((1..rounds).contains(&accepted), "{accepted} of {rounds} were accepted");
}
