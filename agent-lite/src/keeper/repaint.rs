//! Finding output that a full-screen program has already painted over, which the screen model need not parse.

use limpet_wire::grid::Grid;

/// A series of whole rows, each drawn from its first column and cleared to its end.
#[derive(Clone, Copy, Default)]
pub struct Series {
    pub length: usize,
    /// Every row that is drawn before this offset is drawn again after it.
    pub painted_over: usize,
    /// Whether the part before that offset ends by resetting the colours. Otherwise it leaves them alone.
    pub resets_colours: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Colours {
    Untouched,
    Reset,
    Set,
}

/// The series that `bytes` starts with. It may be empty.
pub fn series(bytes: &[u8], grid: Grid) -> Series {
    let (mut length, mut colours) = (0, Colours::Untouched);
    // For each row, the last place before its latest drawing where the colours are known.
    let (mut restarts, mut restart) = (Vec::new(), (0, false));
    loop {
        if colours != Colours::Set {
            restart = (length, colours == Colours::Reset);
        }
        let Some((row, end)) = whole_row(bytes, length, grid, &mut colours) else { break };
        if restarts.len() <= row {
            restarts.resize(row + 1, None);
        }
        (restarts[row], length) = (Some(restart), end);
    }
    let (painted_over, resets_colours) = restarts.into_iter().flatten().min().unwrap_or_default();
    Series { length, painted_over, resets_colours }
}

/// Reads a move to a row's start, ASCII and colours that fit in the row, and an erase to its end. Returns the row and
/// the offset after it.
fn whole_row(bytes: &[u8], start: usize, grid: Grid, colours: &mut Colours) -> Option<(usize, usize)> {
    let (mut parameters, b'H', mut at) = control(bytes, start)? else { return None };
    if let [row @ .., b';', b'1'] = parameters {
        parameters = row;
    }
    let row = match *parameters {
        [] => 1,
        [ones @ b'1'..=b'9'] => ones - b'0',
        [tens @ b'1'..=b'9', ones @ b'0'..=b'9'] => (tens - b'0') * 10 + (ones - b'0'),
        _ => return None,
    };
    let mut width = 0;
    loop {
        let text = at;
        while at < bytes.len() && matches!(bytes[at], b' '..=b'~') {
            at += 1;
        }
        width += at - text;
        let (parameters, action, end) = control(bytes, at)?;
        match (parameters, action) {
            ([], b'K') if width < grid.cols.into() => return Some((row.into(), end)),
            ([] | [b'0'], b'm') => *colours = Colours::Reset,
            (_, b'm') => *colours = Colours::Set,
            _ => return None,
        }
        at = end;
    }
}

/// The numbers and the final byte of the control sequence at `start`, and the offset after it.
#[inline(always)]
fn control(bytes: &[u8], start: usize) -> Option<(&[u8], u8, usize)> {
    let [0x1b, b'[', rest @ ..] = &bytes[start..] else { return None };
    let mut count = 0;
    while count < rest.len() && matches!(rest[count], b'0'..=b';') {
        count += 1;
    }
    Some((&rest[..count], *rest.get(count)?, start + count + 3))
}
