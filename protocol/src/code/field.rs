//! Arithmetic in GF(2^16), on single elements and on whole blocks.
//!
//! `reed-solomon-simd` supplies the field and its SIMD multiplication. Its own decoder is made for
//! thousands of shards and begins with two transforms of the whole field, which a read of one block
//! cannot afford. So the code is a small matrix, defined here and in `docs/formats.md`.

use std::sync::LazyLock;

use reed_solomon_simd::engine::{DefaultEngine, Engine, GF_MODULUS, tables};

/// An element of GF(2¹⁶).
pub type Element = u16;

/// Elements lie in runs of this many bytes: 32 low bytes, then their high bytes.
pub const RUN_BYTES: usize = 64;

static ENGINE: LazyLock<DefaultEngine> = LazyLock::new(DefaultEngine::new);

/// The logarithm of `a / b`. Neither is 0.
fn log_ratio(a: Element, b: Element) -> u16 {
    let log = &tables::get_exp_log().log;
    let (a, b) = (log[usize::from(a)], log[usize::from(b)]);
    if a >= b { a - b } else { GF_MODULUS - (b - a) }
}

/// `x * a / b`, where `b` is not 0.
pub fn scale(x: Element, a: Element, b: Element) -> Element {
    let tables::ExpLog { exp, log } = tables::get_exp_log();
    if a == 0 { 0 } else { tables::mul(x, log_ratio(a, b), exp, log) }
}

/// Sets `sum` to the weighted sum of the terms, which have its length, a multiple of the run.
///
/// By Horner's rule the sum so far is scaled instead of each term, so no term is copied.
pub fn combine<'a>(terms: impl Iterator<Item = (Element, &'a [u8])>, sum: &mut [u8]) {
    let rescale = |sum: &mut [u8], from, to| {
        if from != to {
            ENGINE.mul(sum.as_chunks_mut::<RUN_BYTES>().0, log_ratio(from, to));
        }
    };
    let mut terms = terms.filter(|&(weight, _)| weight != 0);
    let Some((mut pending, first)) = terms.next() else { return sum.fill(0) };
    sum.copy_from_slice(first);
    for (weight, term) in terms {
        rescale(sum, std::mem::replace(&mut pending, weight), weight);
        for (to, from) in sum.as_chunks_mut().0.iter_mut().zip(term.as_chunks().0) {
            *to = (u128::from_ne_bytes(*to) ^ u128::from_ne_bytes(*from)).to_ne_bytes();
        }
    }
    rescale(sum, pending, 1);
}

/// The weights with which the independent `vectors` add up to `goal`. There are as many of them as
/// each has elements.
pub fn solve(vectors: &[Vec<Element>], goal: &[Element]) -> Vec<Element> {
    let size = goal.len();
    let equation = |nth: usize| vectors.iter().map(|v| v[nth]).chain([goal[nth]]).collect();
    let mut rows: Vec<Vec<Element>> = (0..size).map(equation).collect();
    for column in 0..size {
        let pivot = (column..size).find(|&row| rows[row][column] != 0);
        rows.swap(column, pivot.expect("the vectors are independent"));
        let pivot = rows[column].clone();
        for (_, row) in rows.iter_mut().enumerate().filter(|&(nth, _)| nth != column) {
            let factor = row[column];
            for (element, &other) in row.iter_mut().zip(&pivot) {
                *element ^= scale(other, factor, pivot[column]);
            }
        }
    }
    rows.iter().enumerate().map(|(nth, row)| scale(row[size], 1, row[nth])).collect()
}
