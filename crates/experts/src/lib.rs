//! Which experts the card holds, and who computes a miss.
