//! The method itself, with Jacobi's preconditioner, on one rank's rows or on all.

use gasline::{MainResult, Team};

/// The norm of the residual at which it stops, as a share of that of b.
pub const TOLERANCE: f64 = 1e-9;

pub struct Solution {
    pub x: Vec<f64>,
    pub iterations: u32,
}

/// A whole matrix on one rank.
pub trait Serial {
    fn diagonal(&self, row: usize) -> f64;

    fn multiply(&self, x: &[f64], product: &mut [f64]);

    fn solve(&self, b: &[f64], limit: u32) -> MainResult<Solution> {
        let multiply = |x: &[f64], product: &mut [f64]| {
            self.multiply(x, product);
            Ok(())
        };
        solve(None, b, |row| self.diagonal(row), multiply, limit)
    }
}

/// Collective, if the rows are spread over a team. `multiply` gives this rank's rows of a product.
pub fn solve(
    team: Option<&Team>,
    b: &[f64],
    diagonal: impl Fn(usize) -> f64,
    mut multiply: impl FnMut(&[f64], &mut [f64]) -> gasline::Result<()>,
    limit: u32,
) -> MainResult<Solution> {
    let add = |left: [f64; 2], right: [f64; 2]| [left[0] + right[0], left[1] + right[1]];
    let total = |mine| team.map_or(Ok(mine), |team| team.allreduce(mine, add));
    let scales = Vec::from_iter((0..b.len()).map(|row| 1.0 / diagonal(row)));
    // The residual times itself, and times its preconditioned form.
    let measure = |residual: &[f64]| {
        let terms = residual.iter().zip(&scales).map(|(r, scale)| [r * r, r * r * scale]);
        total(terms.fold([0.0; 2], add))
    };
    let [mut x, mut direction, mut product] = [(); 3].map(|()| vec![0.0; b.len()]);
    let (mut residual, mut beta, mut iterations) = (b.to_vec(), 0.0, 0);
    let [start, mut rho] = measure(&residual)?;
    if !start.is_normal() {
        return Err("the matrix's entries are too large or too small to square; scale them".into());
    }
    let mut left = start;
    while iterations < limit {
        iterations += 1;
        for ((p, r), scale) in direction.iter_mut().zip(&residual).zip(&scales) {
            *p = r * scale + beta * *p;
        }
        multiply(&direction, &mut product)?;
        let mine = direction.iter().zip(&product).map(|(p, q)| p * q).sum();
        let [curvature, _] = total([mine, 0.0])?;
        if curvature.is_nan() || curvature <= 0.0 {
            return Err("the matrix is not positive definite, as this method needs".into());
        }
        let (alpha, last) = (rho / curvature, rho);
        x.iter_mut().zip(&direction).for_each(|(x, p)| *x += alpha * p);
        residual.iter_mut().zip(&product).for_each(|(r, q)| *r -= alpha * q);
        [left, rho] = measure(&residual)?;
        if left / start <= TOLERANCE * TOLERANCE {
            return Ok(Solution { x, iterations });
        }
        beta = rho / last;
    }
    let share = (left / start).sqrt();
    let cause =
        format!("the residual is still {share:.1e} of b; give more --iterations than {limit}");
    Err(cause.into())
}
