//! What the driver tells a job, and what it hears back.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::results::{Host, Row, Setup};

/// The work of one job.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Task {
    /// Describe each host and its conduits.
    Survey,
    /// Time every chosen case, or only the headline ones. It should take `time`, and drops cases
    /// only if it outlasts the `share` that its setup has in all passes together. The cases whose
    /// indices are `resting` sit this pass out.
    Measure { setup: Setup, full: bool, time: Duration, share: Duration, resting: Vec<usize> },
}

impl Task {
    pub fn parse(text: &str) -> serde_json::Result<Self> {
        serde_json::from_str(text)
    }
}

/// One line of a job's standard output.
#[derive(Debug, Serialize, Deserialize)]
pub enum News {
    /// What the survey found on the host whose first rank is given.
    Host(u32, Host),
    /// Where the survey found a rank to be bound.
    Bound { rank: u32, first_cpu: usize },
    /// The case with this index begins.
    Begun(usize),
    /// The rows of the case that began last.
    Measured(Vec<Row>),
}

impl News {
    pub fn tell(&self) {
        println!("{}", serde_json::to_string(self).expect("every key is a string"));
    }
}
