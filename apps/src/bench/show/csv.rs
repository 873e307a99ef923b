//! CSV, with one line for each row of each run.

use super::printable;
use crate::bench::results::{Kind, Results, Row, Run};

const HEADER: &str = "conduit,pshm,progress,ranks,hosts,suite,name,bytes,kind,median_ns,p99_ns,\
                      ops_per_second,bytes_per_second,samples,batch\n";

pub fn csv(results: &Results) -> String {
    let mut text = HEADER.to_owned();
    let (ranks, hosts) = (results.settings.ranks, results.machine.hosts.len());
    for Run { setup, rows, .. } in &results.runs {
        let (conduit, pshm, progress) = (field(&setup.conduit), setup.pshm, field(&setup.progress));
        for row @ Row { bytes, median_ns, p99_ns, samples, batch, .. } in rows {
            let (suite, name) = (field(&row.suite), field(&row.name));
            let (rate, bandwidth) = (row.per_second(), row.bytes_per_second());
            let kind = if row.kind == Kind::Rate { "rate" } else { "latency" };
            text += &format!(
                "{conduit},{pshm},{progress},{ranks},{hosts},{suite},{name},{bytes},{kind},\
                 {median_ns},{p99_ns},{rate:.1},{bandwidth:.0},{samples},{batch}\n"
            );
        }
    }
    text
}

fn field(text: &str) -> String {
    let mut text = printable(text);
    // A spreadsheet would run it as a formula.
    if text.trim_start().starts_with(['=', '+', '-', '@']) {
        text.insert(0, '\'');
    }
    if text.contains([',', '"']) { format!("\"{}\"", text.replace('"', "\"\"")) } else { text }
}
