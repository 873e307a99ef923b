//! Reads arbitrary bytes as what ranks tell each other under another launcher.

use super::{Entry, connect, tree};
use crate::fuzz::decoded;

pub fn router_messages(bytes: &[u8]) {
    decoded::<Entry>(bytes);
    decoded::<connect::Address>(bytes);
    decoded::<tree::Message>(bytes);
}
