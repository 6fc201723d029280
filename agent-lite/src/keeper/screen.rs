//! The model of a pane's screen, and the bytes that rebuild it on a viewer's terminal.

use std::collections::VecDeque;
use std::fmt::Write;
use std::num::NonZeroU16;

use limpet_wire::grid::Grid;
use vt100::capture::RowContents;

use super::repaint;

const ESC: u8 = 0x1b;
/// A sequence that is still open after this many bytes is no longer waited for.
const LONGEST_SEQUENCE: usize = 4096;
/// Shorter runs of text are not worth searching for a part to skip.
const LONG_RUN: usize = 2048;
/// What the DEC line-drawing set shows for `_` to `~`.
const LINE_DRAWING: &str = " ◆▒␉␌␍␊°±␤␋┘┐┌└┼⎺⎻─⎼⎽├┤┴┬│≤≥π≠£·";
/// Modes that vt100 does not keep: insert, autowrap, focus events and urxvt's mouse encoding.
const OTHER_MODES: [(Option<u8>, u16); 4] = [(None, 4), (Some(b'?'), 7), (Some(b'?'), 1004), (Some(b'?'), 1015)];

pub struct Screen {
    parser: vt100::Parser<Extras>,
    line_drawing: bool,
    /// The last bytes taken were skipped, so the start of their run has been seen.
    skipping: bool,
}

#[derive(Default)]
struct Extras {
    title: String,
    modes: [Option<char>; OTHER_MODES.len()],
    scrolled_off: VecDeque<String>,
    lines_wanted: usize,
}

impl vt100::Callbacks for Extras {
    fn set_window_title(&mut self, _: &mut vt100::Screen, title: &[u8]) {
        self.title = String::from_utf8_lossy(title).chars().filter(|c| !c.is_control()).take(256).collect();
    }

    fn unhandled_csi(&mut self, _: &mut vt100::Screen, prefix: Option<u8>, _: Option<u8>, all: &[&[u16]], end: char) {
        for (known, state) in OTHER_MODES.iter().zip(&mut self.modes) {
            if matches!(end, 'h' | 'l') && known.0 == prefix && all.contains(&&[known.1][..]) {
                *state = Some(end);
            }
        }
    }

    fn on_scroll(&mut self, row: RowContents<'_>, alternate: bool) {
        if self.lines_wanted == 0 || alternate {
            return;
        }
        if self.scrolled_off.len() == self.lines_wanted {
            self.scrolled_off.pop_front();
        }
        let mut line = String::new();
        let _ = row.write_formatted_basic(&mut line, &mut Default::default());
        self.scrolled_off.push_back(line);
    }
}

fn parser(grid: Grid) -> vt100::Parser<Extras> {
    vt100::Parser::new_with_callbacks(nonzero(grid.rows), nonzero(grid.cols), 0, Extras::default())
}

fn nonzero(size: u16) -> NonZeroU16 {
    NonZeroU16::new(size).unwrap_or(NonZeroU16::MIN)
}

impl Screen {
    pub fn new(grid: Grid) -> Self {
        Self { parser: parser(grid), line_drawing: false, skipping: false }
    }

    pub fn grid(&self) -> Grid {
        let (rows, cols) = self.parser.screen().size();
        Grid { cols: cols.get(), rows: rows.get() }
    }

    pub fn resize(&mut self, grid: Grid) {
        self.parser.set_size(nonzero(grid.rows), nonzero(grid.cols));
    }

    /// Column, then row.
    pub fn cursor(&self) -> (u16, u16) {
        let (row, column) = self.parser.screen().cursor_position();
        (column.min(self.grid().cols - 1), row)
    }

    pub fn title(&self) -> &str {
        &self.parser.callbacks().title
    }

    pub fn is_blank(&self) -> bool {
        self.parser.screen().contents().trim().is_empty()
    }

    /// Takes output, and tells how much. An unfinished sequence or character at the end is left for the next call. So
    /// is the end of a long run of text, if it has at most `may_leave` bytes: during a flood nothing is parsed at all.
    pub fn feed(&mut self, bytes: &[u8], may_leave: usize) -> usize {
        let mut rest = bytes;
        let mut unsearched = if self.parser.callbacks().lines_wanted > 0 { 0 } else { bytes.len() };
        while !rest.is_empty() {
            if (LONG_RUN..=unsearched).contains(&rest.len()) {
                let series = repaint::series(rest, self.grid());
                if series.resets_colours {
                    self.sequence(b"\x1b[m");
                }
                unsearched = rest.len() - series.length;
                rest = &rest[series.painted_over..];
            }
            if rest[0] == ESC {
                let length = match sequence_length(rest) {
                    Some(length) => length,
                    None if rest.len() < LONGEST_SEQUENCE => break,
                    None => rest.len(),
                };
                self.sequence(&rest[..length]);
                rest = &rest[length..];
                continue;
            }
            let end = memchr::memchr(ESC, rest);
            let run = &rest[..end.unwrap_or_else(|| rest.len() - unfinished_character(rest))];
            let (head, tail) = self.ends_that_matter(run).unwrap_or((0, 0));
            self.text(&run[..head]);
            self.skipping = tail > 0 && end.is_none() && rest.len() - tail <= may_leave;
            if self.skipping {
                return bytes.len() - rest.len() + tail;
            }
            self.text(&run[tail..]);
            rest = &rest[run.len()..];
            if end.is_none() {
                break;
            }
        }
        bytes.len() - rest.len()
    }

    /// Where the skippable middle of a run starts and ends. One screenful of lines brings the cursor to where it
    /// scrolls, and the last screenful pushes out everything before it.
    fn ends_that_matter(&self, run: &[u8]) -> Option<(usize, usize)> {
        if run.len() < LONG_RUN || self.parser.callbacks().lines_wanted > 0 {
            return None;
        }
        let rows = usize::from(self.grid().rows);
        let head = if self.skipping { 0 } else { memchr::memchr_iter(b'\n', run).nth(rows)? + 1 };
        let tail = memchr::memrchr_iter(b'\n', run).nth(rows)?;
        // Only a carriage return makes the column independent of what was skipped.
        let tail = memchr::memrchr(b'\r', &run[..tail])?;
        (head < tail).then_some((head, tail))
    }

    /// Some sequences that vt100 lacks have an equivalent that it knows.
    fn sequence(&mut self, sequence: &[u8]) {
        self.skipping = false;
        match &sequence[1..] {
            [b'(', set] => self.line_drawing = *set == b'0',
            b"D" => self.parser.process(b"\n"),
            b"E" => self.parser.process(b"\r\n"),
            b"[s" => self.parser.process(b"\x1b7"),
            b"[u" => self.parser.process(b"\x1b8"),
            b"[?1047h" => self.parser.process(b"\x1b[?47h"),
            b"[?1047l" => self.parser.process(b"\x1b[?47l"),
            b"c" => {
                self.line_drawing = false;
                self.parser.callbacks_mut().modes = Default::default();
                self.parser.process(sequence);
            }
            _ => self.parser.process(sequence),
        }
    }

    fn text(&mut self, text: &[u8]) {
        if !self.line_drawing {
            return self.parser.process(text);
        }
        for &byte in text {
            match byte.checked_sub(b'_').and_then(|index| LINE_DRAWING.chars().nth(index.into())) {
                Some(glyph) => self.parser.process(glyph.encode_utf8(&mut [0; 4]).as_bytes()),
                None => self.parser.process(&[byte]),
            }
        }
    }

    pub fn capture(&self) -> String {
        self.parser.screen().contents_formatted_basic()
    }

    /// The last `lines` that `output` scrolls off a screen of this size.
    pub fn history(&self, output: &[u8], lines: usize) -> String {
        let mut scratch = Self::new(self.grid());
        scratch.parser.callbacks_mut().lines_wanted = lines;
        scratch.feed(output, 0);
        scratch.parser.callbacks().scrolled_off.iter().flat_map(|line| [line, "\x1b[m\n"]).collect()
    }

    /// What brings a freshly reset terminal to this state.
    pub fn replay(&self) -> String {
        let screen = self.parser.screen();
        // vt100 does not tell its margins or its saved cursor, so a copy is asked to move there.
        let mut copy = parser(Grid { cols: 1, rows: 1 });
        let mut out = String::new();
        if screen.alternate_screen() {
            *copy.screen_mut() = screen.clone();
            copy.process(b"\x1b[?1049l");
            out += &copy.screen().contents_formatted();
            out += "\x1b[?1049h";
        }
        out += &screen.state_formatted();
        *copy.screen_mut() = screen.clone();
        let mut position_after = |moves: &[u8]| {
            copy.process(moves);
            let (row, column) = copy.screen().cursor_position();
            (row + 1, column + 1)
        };
        let (row, column) = position_after(b"");
        let reach = (position_after(b"\x1b[H").0, position_after(b"\x1b[999H").0);
        let saved = position_after(b"\x1b8");
        let (top, bottom) = (position_after(b"\x1b[?6h").0, position_after(b"\x1b[999H").0);
        let has_margins = (top, bottom) != (1, self.grid().rows);
        if saved != (1, 1) {
            let _ = write!(out, "\x1b[{};{}H\x1b7", saved.0, saved.1);
        }
        if has_margins {
            let _ = write!(out, "\x1b[{top};{bottom}r");
        }
        if has_margins && reach == (top, bottom) {
            let _ = write!(out, "\x1b[?6h\x1b[{};{column}H", row.saturating_sub(top) + 1);
        } else if has_margins || saved != (1, 1) {
            out += "\x1b[m";
            out += &screen.cursor_state_formatted();
            out += &screen.attributes_formatted();
        }
        for ((prefix, number), state) in OTHER_MODES.iter().zip(self.parser.callbacks().modes) {
            if let Some(state) = state {
                let _ = write!(out, "\x1b[{}{number}{state}", if prefix.is_some() { "?" } else { "" });
            }
        }
        if !self.title().is_empty() {
            let _ = write!(out, "\x1b]2;{}\x07", self.title());
        }
        if self.line_drawing {
            out += "\x1b(0";
        }
        out
    }
}

/// The length of the escape sequence that `bytes` starts with, or `None` if it is unfinished. Another escape ends any
/// sequence, which covers the string terminator too.
fn sequence_length(bytes: &[u8]) -> Option<usize> {
    let (start, is_last): (usize, fn(u8) -> bool) = match *bytes.get(1)? {
        b'[' => (2, |byte| byte >= b'@'),
        b']' => (2, |byte| byte == 7),
        b'P' | b'X' | b'^' | b'_' => (2, |_| false),
        _ => (1, |byte| byte >= b'0'),
    };
    let cancels = |byte| byte == 0x18 || byte == 0x1a;
    let end = start + bytes[start..].iter().position(|&byte| byte == ESC || cancels(byte) || is_last(byte))?;
    Some(end + usize::from(bytes[end] != ESC))
}

/// How many bytes at the end are the start of a UTF-8 character.
fn unfinished_character(bytes: &[u8]) -> usize {
    let lead = bytes.iter().rev().take(3).zip(1..).find(|(byte, _)| byte.leading_ones() != 1);
    lead.filter(|(byte, have)| byte.leading_ones() as usize > *have).map_or(0, |(_, have)| have)
}
