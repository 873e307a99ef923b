//! Gives the PMI client arbitrary replies.

use super::Pmi;
use crate::fuzz::socket_with;
use crate::job::store::{Store, fetch, publish};

/// Starts a job against a server that says `replies` and hangs up.
pub fn pmi_replies(replies: &[u8]) {
    let outcome = Pmi::new(socket_with(replies), None).start(true).and_then(|pmi| {
        publish(&pmi, 0, "name", b"x")?;
        pmi.fence()?;
        fetch(&pmi, 1, "name")
    });
    match outcome {
        Ok(value) => assert!((1..replies.len()).contains(&value.len())),
        Err(refusal) => assert!(refusal.0.len() < 800, "{refusal}"),
    }
}
