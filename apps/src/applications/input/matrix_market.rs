//! Square sparse matrices in the MatrixMarket coordinate format.

use super::text::Text;
use super::{Result, shown};

/// What the first line says.
#[derive(Debug, Clone, Copy)]
pub struct Banner {
    /// The numbers that follow an entry's indices: none in a pattern, and two if it is complex.
    pub values: usize,
    pub symmetry: Symmetry,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Symmetry {
    General,
    Symmetric,
    Skew,
    Hermitian,
}

/// What the size line says.
#[derive(Debug, Clone, Copy)]
pub struct Size {
    pub rows: u32,
    pub entries: u64,
}

/// The part of a line that is not a comment. A `%` that ends a field, as in `5%`, starts none.
fn data(line: &str) -> &str {
    let starts_field = |at: &usize| *at == 0 || line[..*at].ends_with(char::is_whitespace);
    let comment = line.match_indices('%').map(|(at, _)| at).find(starts_field);
    line[..comment.unwrap_or(line.len())].trim()
}

impl Banner {
    /// Returns nothing if the line is not meant as one.
    pub fn parse(line: &str) -> Result<Option<Self>> {
        let Some(comment) = line.trim().strip_prefix('%') else { return Ok(None) };
        let comment = comment.trim_start_matches('%').to_ascii_lowercase();
        let words = Vec::from_iter(comment.split_whitespace());
        let ["matrixmarket", "matrix" | "vector", rest @ ..] = &words[..] else { return Ok(None) };
        let ("matrix", ["coordinate", field, symmetry, ..]) = (words[1], rest) else {
            return Err("only a sparse matrix can be read; save it with a first line such as \
                        `%%MatrixMarket matrix coordinate real symmetric`"
                .into());
        };
        let values = match *field {
            "pattern" => 0,
            "real" | "double" | "integer" => 1,
            "complex" => 2,
            _ => return Err(format!("{} is not real, integer, complex or pattern", shown(field))),
        };
        let symmetry = match *symmetry {
            "general" => Symmetry::General,
            "symmetric" => Symmetry::Symmetric,
            "skew-symmetric" => Symmetry::Skew,
            "hermitian" => Symmetry::Hermitian,
            _ => return Err(format!("{} is no symmetry, as `general` is", shown(symmetry))),
        };
        Ok(Some(Self { values, symmetry }))
    }

    /// Reads the size line, which follows the banner, and has `admit` judge it.
    pub fn size(self, text: &mut Text<'_>, admit: impl Fn(Size) -> Result<()>) -> Result<Size> {
        let size = text.find(|line| {
            let numbers = Vec::from_iter(data(line).split_whitespace().map(str::parse::<u64>));
            let size = match numbers[..] {
                [] => return Ok(None),
                [Ok(rows), Ok(columns), Ok(_)] if rows != columns => {
                    return Err(format!("it is {rows} by {columns}; give a square matrix"));
                }
                [Ok(rows @ 1..0xffff_ffff), Ok(_), Ok(entries)] => {
                    Size { rows: rows as u32, entries }
                }
                _ => {
                    return Err(format!(
                        "{} is not a size line; give the rows (1 to 2^32 - 2), the columns and \
                         the entries, parted by blanks",
                        shown(data(line))
                    ));
                }
            };
            admit(size).map(|()| Some(size))
        })?;
        size.ok_or("the file ends before its size line; is it cut short?".into())
    }

    /// Gives `visit` the row and column of each entry, counted from 0, and the text of its first
    /// [`value`], which is `1` in a pattern.
    pub fn entries(
        self,
        text: &mut Text<'_>,
        Size { rows, entries }: Size,
        mut visit: impl FnMut([u32; 2], &str) -> Result<()>,
    ) -> Result<()> {
        let index = |field: &str| match field.parse::<u32>() {
            Ok(index) if (1..=rows).contains(&index) => Ok(index - 1),
            _ => Err(format!("{} is not an index from 1 to {rows}", shown(field))),
        };
        let mut count = 0;
        text.for_each(|line| {
            let mut fields = data(line).split_whitespace();
            let (Some(row), column) = (fields.next(), fields.next()) else { return Ok(()) };
            let Some(column) = column.filter(|_| fields.clone().count() == self.values) else {
                let len = 2 + self.values;
                return Err(format!("an entry of this matrix is {len} numbers, parted by blanks"));
            };
            count += 1;
            if count > entries {
                return Err(format!("the size line promises only {entries} entries; correct it"));
            }
            visit([index(row)?, index(column)?], fields.next().unwrap_or("1"))
        })?;
        match count < entries {
            true => {
                Err(format!("the file ends after {count} of {entries} entries; is it cut short?"))
            }
            false => Ok(()),
        }
    }
}

pub fn value(field: &str) -> Result<f64> {
    // Fortran writes a D for the exponent.
    let number = field.parse().or_else(|_| field.replace(['d', 'D'], "e").parse());
    let number = number.ok().filter(|it: &f64| it.is_finite());
    number.ok_or_else(|| format!("{} is not a finite number, such as -1.5e3", shown(field)))
}
