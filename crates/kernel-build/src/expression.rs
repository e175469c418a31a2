//! The integer expressions that `abi.cuh` and `KERNEL` lines may hold.

use crate::Result;

/// Evaluates sums of products of integers and earlier constants.
pub fn evaluate(text: &str, constants: &[(String, u32)]) -> Result<u32> {
    let overflow = || format!("`{}` does not fit in a u32", text.trim());
    text.split('+').try_fold(0u32, |sum, term| {
        let multiply = |product: u32, text: &str| product.checked_mul(factor(text, constants)?).ok_or_else(overflow);
        sum.checked_add(term.split('*').try_fold(1, multiply)?).ok_or_else(overflow)
    })
}

fn factor(text: &str, constants: &[(String, u32)]) -> Result<u32> {
    let text = text.trim();
    let digits = text.trim_end_matches(['u', 'U']);
    let literal = match digits.strip_prefix("0x") {
        Some(hexadecimal) => u32::from_str_radix(hexadecimal, 16).ok(),
        // C reads a leading zero as octal.
        None => digits.parse().ok().filter(|_| digits == "0" || !digits.starts_with('0')),
    };
    literal.or_else(|| constants.iter().find(|(name, _)| name == text).map(|&(_, value)| value)).ok_or_else(|| {
        format!("`{text}` is neither an integer nor an earlier constant; only `*` and `+` may join them")
    })
}
