//! Sizes as people write them.

use crate::{Error, Result, error, quoted};

/// Reads a size such as `4096`, `64K`, `128.0MB` or `2 GiB`. Every unit is a power of 1024.
pub fn parse_size(text: &str) -> Result<u64> {
    let bad = || error!("{} is not a size: write bytes, or as in 64K, 128MB or 1.5G", quoted(text));
    let trimmed = text.trim();
    let digits = trimmed.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(trimmed.len());
    let (number, unit) = trimmed.split_at(digits);
    let shift = match unit.trim_start().to_ascii_uppercase().as_str() {
        "" | "B" => 0,
        "K" | "KB" | "KIB" => 10,
        "M" | "MB" | "MIB" => 20,
        "G" | "GB" | "GIB" => 30,
        "T" | "TB" | "TIB" => 40,
        _ => return Err(bad()),
    };
    let too_large = || error!("{} is too large a size", quoted(text));
    if let Ok(whole) = number.parse::<u64>() {
        return whole.checked_mul(1 << shift).ok_or_else(too_large);
    }
    let bytes = number.parse::<f64>().map_err(|_| bad())? * (1u64 << shift) as f64;
    if bytes < u64::MAX as f64 { Ok(bytes as u64) } else { Err(too_large()) }
}

/// A cap on segments, as in `128MB/P` (for each process) or `0.5/H` (half of a host's memory).
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SegmentLimit {
    amount: Amount,
    per_host: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Amount {
    Bytes(u64),
    Share(f64),
}

impl SegmentLimit {
    /// Reads what a host's ranks share: a size, or a part of its memory as in `0.5` or `2/3`.
    pub(crate) fn of_host(text: &str) -> Result<Self> {
        let number = |text: &str| text.trim().parse::<f64>().ok();
        let share = match text.split_once('/') {
            Some((above, below)) => number(above).zip(number(below)).map(|(it, whole)| it / whole),
            None => number(text),
        };
        let amount = match share.filter(|share| *share > 0.0 && *share <= 1.0) {
            Some(share) => Amount::Share(share),
            None => Amount::Bytes(parse_size(text).map_err(|_| {
                error!("{} is neither a size such as 64G nor a share such as 2/3", quoted(text))
            })?),
        };
        Ok(Self { amount, per_host: true })
    }

    pub(crate) fn bytes_per_rank(self, memory: u64, ranks_on_host: u64) -> u64 {
        let bytes = match self.amount {
            Amount::Bytes(bytes) => bytes,
            Amount::Share(share) => (memory as f64 * share) as u64,
        };
        if self.per_host { bytes / ranks_on_host } else { bytes }
    }
}

impl std::str::FromStr for SegmentLimit {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (size, scope) = text.split_once('/').unwrap_or((text, "P"));
        let per_host = match scope.trim() {
            "P" | "p" => false,
            "H" | "h" => true,
            _ => return Err(error!("{} must end in /P (a process) or /H (a host)", quoted(text))),
        };
        let amount = match size.trim().parse::<f64>() {
            Ok(share) if share > 0.0 && share <= 1.0 => Amount::Share(share),
            _ => Amount::Bytes(parse_size(size)?),
        };
        if amount == Amount::Bytes(0) {
            return Err(error!("{} leaves no room for a segment", quoted(text)));
        }
        Ok(Self { amount, per_host })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn sizes_have_binary_units() {
        for (text, bytes) in [("0", 0), ("64k", 65536), (" 2 GiB ", 2 << 30), ("1.5MB", 3 << 19)] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for text in ["", "-1", "1e9", "K", "1.2.3", "12 parsecs", "99999999999T", "inf"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_host_shares_a_size_or_a_fraction() {
        let of = |text| SegmentLimit::of_host(text).map(|it| it.bytes_per_rank(1 << 30, 4) >> 20);
        assert_eq!(["5/8", "0.25", "512M", "1 GB"].map(of), [Ok(160), Ok(64), Ok(128), Ok(256)]);
        assert!(["1/0", "3/2", "-1", "2G/H", "much"].map(of).iter().all(Result::is_err));
    }

    #[test]
    fn limits_apply_to_a_process_or_a_host() {
        let of = |text: &str| text.parse::<SegmentLimit>().map(|l| l.bytes_per_rank(1 << 30, 4));
        assert_eq!(of("128.0MB/P"), Ok(128 << 20));
        assert_eq!(of("128MB/H"), Ok(32 << 20));
        assert_eq!(of("0.5/H"), Ok(128 << 20));
        assert_eq!(of("8192"), Ok(8192));
        assert!(of("1G/X").is_err() && of("0").is_err() && of("nan").is_err());
    }

    proptest! {
        #[test]
        fn any_text_is_read_or_refused_briefly(text in "[0-9.]{0,25}[ kKMGTiBe/PH-]{0,4}|.{0,300}") {
            if let Err(refusal) = text.parse::<SegmentLimit>() {
                prop_assert!(refusal.to_string().len() < 800);
            }
        }

        #[test]
        fn whole_numbers_are_exact(bytes: u64) {
            prop_assert_eq!(parse_size(&bytes.to_string()), Ok(bytes));
        }
    }
}
