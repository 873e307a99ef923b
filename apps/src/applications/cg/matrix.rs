//! A symmetric matrix from a MatrixMarket file.

use bytemuck::{Pod, Zeroable};

use super::solver::Serial;
use crate::applications::input::Result;
use crate::applications::input::matrix_market::{Banner, Size, Symmetry, value};
use crate::applications::input::text::Text;
use crate::applications::room::Room;

/// How far an entry and its mirror may differ, as a share of the diagonal's size there.
const ROUNDING: f64 = 1e-12;

#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, Pod, Zeroable)]
pub struct Entry {
    pub row: u32,
    pub column: u32,
    pub value: f64,
}

#[derive(Debug, Default)]
pub struct Matrix {
    /// Both triangles, by row and then by column.
    pub entries: Vec<Entry>,
    pub diagonal: Vec<f64>,
}

/// Multiplies each row of `entries`, of which none is empty, by the vector whose elements `x` gives.
#[inline]
pub fn multiply(entries: &[Entry], x: impl Fn(usize) -> f64, product: &mut [f64]) {
    for (row, product) in entries.chunk_by(|one, next| one.row == next.row).zip(product) {
        *product = row.iter().map(|entry| entry.value * x(entry.column as usize)).sum();
    }
}

impl Serial for Matrix {
    fn diagonal(&self, row: usize) -> f64 {
        self.diagonal[row]
    }

    fn multiply(&self, x: &[f64], product: &mut [f64]) {
        multiply(&self.entries, |column| x[column], product);
    }
}

impl Matrix {
    /// Entries at one place are added up, as in the assembly of finite elements.
    pub fn parse(mut text: Text<'_>, room: Room) -> Result<Self> {
        let banner = text.find(|line| match Banner::parse(line)? {
            None if line.trim().is_empty() || line.starts_with('%') => Ok(None),
            None => Err("a MatrixMarket file starts with a line such as \
                         `%%MatrixMarket matrix coordinate real symmetric`"
                .into()),
            Some(it) if it.values == 1 && it.symmetry != Symmetry::Skew => Ok(Some(it)),
            Some(_) => {
                Err("give a matrix that is real or integer, and symmetric or general".into())
            }
        })?;
        let banner = banner.ok_or("it has no matrix; give a MatrixMarket file")?;
        let is_half = banner.symmetry != Symmetry::General;
        let size = banner.size(&mut text, |Size { rows, entries }| {
            let each = if is_half { 2 * 80 } else { 80 };
            room.admit(&[(rows.into(), 120), (entries, each)], "give a smaller matrix")
        })?;
        let (mut entries, mut triangle) = (Vec::new(), None);
        banner.entries(&mut text, size, |[row, column], field| {
            let value = value(field)?;
            entries.push(Entry { row, column, value });
            if is_half && row != column {
                if *triangle.get_or_insert(row > column) != (row > column) {
                    return Err("a symmetric file has one triangle; call this one general".into());
                }
                entries.push(Entry { row: column, column: row, value });
            }
            Ok(())
        })?;
        entries.sort_by_key(|entry| (entry.row, entry.column));
        entries.dedup_by(|later, first| {
            let is_repeat = (later.row, later.column) == (first.row, first.column);
            first.value += if is_repeat { later.value } else { 0.0 };
            is_repeat
        });
        let mut matrix = Self { entries, diagonal: Vec::new() };
        for row in 0..size.rows {
            let value = matrix.at(row, row);
            if value <= 0.0 {
                return Err(format!(
                    "row {} has {value} on the diagonal; give a positive definite matrix",
                    row + 1
                ));
            }
            matrix.diagonal.push(value);
        }
        if !is_half {
            matrix.check_symmetry()?;
        }
        Ok(matrix)
    }

    fn at(&self, row: u32, column: u32) -> f64 {
        let place = self.entries.binary_search_by_key(&(row, column), |it| (it.row, it.column));
        place.map_or(0.0, |place| self.entries[place].value)
    }

    fn check_symmetry(&self) -> Result<()> {
        self.entries.iter().try_for_each(|&Entry { row, column, value }| {
            let [one, other] = [row, column].map(|at| self.diagonal[at as usize].sqrt());
            let (mirror, [row, column]) = (self.at(column, row), [row + 1, column + 1]);
            match (value - mirror).abs() <= ROUNDING * one * other {
                true => Ok(()),
                false => Err(format!(
                    "entry {row} {column} is {value} but entry {column} {row} is {mirror}; give a \
                     symmetric matrix"
                )),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(rest: &str) -> Result<Matrix> {
        let text = format!("%%MatrixMarket matrix {rest}");
        Matrix::parse(Text::new(text.as_bytes()), Room(1 << 20))
    }

    #[test]
    fn a_file_gives_one_matrix_however_it_was_written() {
        let whole = [(0, 0, 4.0), (0, 1, -1.0), (1, 0, -1.0), (1, 1, 3.0)];
        for rest in [
            "coordinate real symmetric\n2 2 3\n1 1 4\n2 1 -1\n2 2 3\n",
            "Coordinate Integer Symmetric\r% upper\r 2\t2 3\r\r2 2 +3\r1 2 -1\r1 1 4",
            "coordinate real general\n2 2 5\n1 1 1.5\n1 2 -1e0\n2 1 -.1D1\n2 2 3.\n1 1 2.5\n",
        ] {
            let entries = whole.map(|(row, column, value)| Entry { row, column, value });
            assert_eq!(parse(rest).unwrap().entries, entries, "{rest}");
        }
    }

    #[test]
    fn a_refusal_names_the_line_and_the_cause() {
        let symmetric = [
            ("", "before its size line"),
            ("2 3 1\n", "line 2: it is 2 by 3"),
            ("2 2\n", "line 2: \"2 2\" is not a size line"),
            ("2 2 99999999999999\n", "line 2: this needs"),
            ("2 2 2\n1 1 1\n", "after 1 of 2 entries"),
            ("1 1 1\n1 1 1\n1 1 1\n", "line 4: the size line promises only 1"),
            ("1 1 1\n0 0 1\n", "line 3: \"0\" is not an index from 1 to 1"),
            ("1 1 1\n1 1\n", "line 3: an entry of this matrix is 3 numbers"),
            ("1 1 1\n1 1 1,5\n", "line 3: \"1,5\" is not a finite number"),
            ("1 1 1\n1 1 nan\n", "line 3: \"nan\" is not a finite number"),
            ("1 1 1\n1 1 5%\n", "line 3: \"5%\" is not a finite number"),
            ("1 1 1\n#N/A 1 1\n", "line 3: \"#N/A\" is not an index"),
            ("2 2 2\n2 1 1\n1 2 1\n", "line 4: a symmetric file has one triangle"),
            ("2 2 1\n1 1 1\n", "row 2 has 0 on the diagonal"),
        ];
        let symmetric =
            symmetric.map(|(rest, it)| (format!("coordinate real symmetric\n{rest}"), it));
        let others = [
            ("array real general\n", "line 1: only a sparse matrix"),
            ("coordinate pattern general\n", "line 1: give a matrix that is real"),
            ("coordinate real general\n2 2 3\n1 1 2\n2 2 2\n2 1 1\n", "entry 1 2 is 0"),
        ];
        for (rest, cause) in symmetric.iter().map(|(rest, it)| (&rest[..], *it)).chain(others) {
            let refusal = parse(rest).unwrap_err();
            assert!(refusal.contains(cause), "{refusal}");
        }
    }
}
