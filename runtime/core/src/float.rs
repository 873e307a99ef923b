//! IEEE 754-2019's `minimum` and `maximum`: a NaN wins, and -0 is less than +0.
//!
//! Unlike a plain comparison, these are associative and commutative, so a reduction gives one answer
//! in whatever order it meets its operands. They have no branches, so that loops of them vectorise.

/// The two operations, on a floating-point type.
#[doc(hidden)]
pub trait Extremes {
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
}

macro_rules! extreme {
    ($name:ident, $float:ty, $bits:ty, $beats:tt, $merge:tt) => {
        #[inline(always)]
        fn $name(self, other: Self) -> Self {
            let unordered = <$bits>::from(self.is_nan() | other.is_nan()).wrapping_neg();
            // A comparison with a NaN would raise a floating-point flag, on which some programs trap.
            let left = <$float>::from_bits(self.to_bits() & !unordered);
            let right = <$float>::from_bits(other.to_bits() & !unordered);
            // The two choices differ only between zeroes of opposite signs.
            let choose = |a: $float, b: $float| if a $beats b { a } else { b }.to_bits();
            let chosen = choose(left, right) $merge choose(right, left);
            <$float>::from_bits(chosen | (<$float>::NAN.to_bits() & unordered))
        }
    };
}

impl Extremes for f32 {
    extreme!(least, f32, u32, <, |);
    extreme!(greatest, f32, u32, >, &);
}

impl Extremes for f64 {
    extreme!(least, f64, u64, <, |);
    extreme!(greatest, f64, u64, >, &);
}

#[test]
fn nan_wins_and_zeroes_have_an_order() {
    let ascending = [f64::NEG_INFINITY, -1.5, -0.0, 0.0, 5e-324, 2.0, f64::INFINITY];
    for (place, low) in ascending.into_iter().enumerate() {
        for high in ascending.into_iter().skip(place) {
            for (left, right) in [(low, high), (high, low)] {
                assert_eq!(left.least(right).to_bits(), low.to_bits());
                assert_eq!(left.greatest(right).to_bits(), high.to_bits());
            }
        }
        for (left, right) in [(low, f64::NAN), (-f64::NAN, low)] {
            assert!(left.least(right).is_nan() && left.greatest(right).is_nan());
            assert!((left as f32).least(right as f32).is_nan());
        }
    }
}
