//! CSV, with one line for each row of each run.

use super::printable;
use crate::bench::results::{Against, Kind, Results, Row, Run};

const HEADER: &str = "conduit,pshm,progress,ranks,hosts,suite,name,bytes,kind,median_ns,p99_ns,\
                      ops_per_second,bytes_per_second,samples,batch";

/// The further columns of a comparison with another library.
const AGAINST: &str = ",peer_ns,ratio,loses,slower_than_bytes";

pub fn csv(results: &Results) -> String {
    let has_peer = results.peer.is_some();
    let mut text = format!("{HEADER}{}\n", if has_peer { AGAINST } else { "" });
    let ranks = results.settings.ranks;
    let hosts = results.machine.hosts.len();
    for Run { setup, rows, .. } in &results.runs {
        let setup = format!("{},{},{}", field(&setup.conduit), setup.pshm, field(&setup.progress));
        for row @ Row { bytes, median_ns, p99_ns, samples, batch, .. } in rows {
            let [suite, name] = [&row.suite, &row.name].map(|text| field(text));
            let rate = row.per_second();
            let bandwidth = row.bytes_per_second();
            let kind = if row.kind == Kind::Rate { "rate" } else { "latency" };
            let against = if has_peer { against(row) } else { String::new() };
            text += &format!(
                "{setup},{ranks},{hosts},{suite},{name},{bytes},{kind},\
                 {median_ns},{p99_ns},{rate:.1},{bandwidth:.0},{samples},{batch}{against}\n"
            );
        }
    }
    text
}

fn against(row: &Row) -> String {
    let Some(Against { median_ns, ratio, slower_than }) = &row.against else {
        return ",,,,".into();
    };
    let larger = slower_than.as_ref().map_or(String::new(), |larger| larger.bytes.to_string());
    format!(",{median_ns},{ratio},{},{larger}", row.loses())
}

fn field(text: &str) -> String {
    let mut text = printable(text);
    // A spreadsheet would run it as a formula.
    if text.trim_start().starts_with(['=', '+', '-', '@']) {
        text.insert(0, '\'');
    }
    if text.contains([',', '"']) { format!("\"{}\"", text.replace('"', "\"\"")) } else { text }
}
