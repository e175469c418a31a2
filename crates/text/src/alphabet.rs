//! The printable characters by which byte-level vocabularies spell bytes.

const fn spells_itself(byte: u8) -> bool {
    matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..=0xFF)
}

/// The other bytes, in order, are spelled U+0100 and up.
const SHIFTED: [u8; 68] = {
    let mut bytes = [0; 68];
    let (mut byte, mut count) = (0, 0);
    while count < bytes.len() {
        if !spells_itself(byte) {
            bytes[count] = byte;
            count += 1;
        }
        byte += 1;
    }
    bytes
};

/// The character that stands for `byte` in a vocabulary's token list.
pub fn byte_spelling(byte: u8) -> char {
    let shifted = SHIFTED.iter().position(|&other| other == byte);
    shifted.and_then(|index| char::from_u32(256 + index as u32)).unwrap_or(char::from(byte))
}

/// Appends the bytes that `token` spells. A character outside the alphabet stands for itself.
pub(crate) fn append_bytes(token: &str, out: &mut Vec<u8>) {
    for letter in token.chars() {
        match u8::try_from(letter) {
            Ok(byte) if spells_itself(byte) => out.push(byte),
            _ => match SHIFTED.get((letter as usize).wrapping_sub(256)) {
                Some(&byte) => out.push(byte),
                None => out.extend(letter.encode_utf8(&mut [0; 4]).bytes()),
            },
        }
    }
}
