//! A pane's recent output, and the screen that is worked out from it only when someone looks.

use std::os::fd::BorrowedFd;

use limpet_wire::grid::Grid;

use super::protocol::Slice;
use super::screen::Screen;

/// How much output can always be read back. Up to twice this is held.
pub const KEPT: usize = 64 * 1024;
/// The terminal's own buffer, and so the least room worth a read.
const LEAST_ROOM: usize = 4096;

pub struct Output {
    recent: Vec<u8>,
    /// How many bytes came before `recent`.
    dropped: u64,
    /// How much of `recent` the screen has taken.
    fed: usize,
    screen: Screen,
}

impl Output {
    pub fn new(grid: Grid) -> Self {
        // Pages that are never written cost nothing.
        Self { recent: Vec::with_capacity(2 * KEPT), dropped: 0, fed: 0, screen: Screen::new(grid) }
    }

    pub fn size(&self) -> u64 {
        self.dropped + self.recent.len() as u64
    }

    pub fn read_from(&mut self, source: BorrowedFd<'_>) -> rustix::io::Result<usize> {
        self.make_room();
        rustix::io::read(source, rustix::buffer::spare_capacity(&mut self.recent))
    }

    fn make_room(&mut self) {
        if self.recent.capacity() - self.recent.len() >= LEAST_ROOM {
            return;
        }
        self.fed += self.screen.feed(&self.recent[self.fed..], KEPT);
        let old = self.recent.len() - KEPT;
        self.recent.drain(..old);
        self.fed -= old;
        self.dropped += old as u64;
    }

    pub fn screen(&mut self) -> &mut Screen {
        self.fed += self.screen.feed(&self.recent[self.fed..], 0);
        &mut self.screen
    }

    /// The screen, then any sequence that the program has begun, so that later output continues from exactly here.
    pub fn replay(&mut self) -> Vec<u8> {
        let mut bytes = self.screen().replay().into_bytes();
        bytes.extend_from_slice(&self.recent[self.fed..]);
        bytes
    }

    pub fn capture(&mut self, history: usize) -> String {
        let screen = self.screen().capture();
        if history == 0 { screen } else { self.screen.history(&self.recent, history) + &screen }
    }

    pub fn slice(&self, from: u64, most: usize) -> Slice {
        let from = from.clamp(self.dropped, self.size());
        let rest = &self.recent[(from - self.dropped) as usize..];
        Slice { from, size: self.size(), bytes: rest[..most.min(rest.len())].to_vec() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GRID: Grid = Grid { cols: 40, rows: 10 };

    impl Output {
        fn push(&mut self, bytes: &[u8]) {
            for piece in bytes.chunks(LEAST_ROOM) {
                self.make_room();
                self.recent.extend_from_slice(piece);
            }
        }
    }

    fn terminal(bytes: &[u8]) -> vt100::Parser {
        let mut terminal = vt100::Parser::new(GRID.rows.try_into().unwrap(), GRID.cols.try_into().unwrap(), 0);
        terminal.process(bytes);
        terminal
    }

    /// Mostly a whole row, as a full-screen program draws it.
    fn row(random: &mut fastrand::Rng) -> String {
        let colours = ["", "", "\x1b[m", "\x1b[0m", "\x1b[1m", "\x1b[44m", "\x1b[0;32m"];
        let [before, after] = [(); 2].map(|()| colours[random.usize(..colours.len())]);
        let (row, text) = (random.u8(1..12), random.alphabetic().to_string().repeat(random.usize(..40)));
        let (row, column, more) = match random.usize(..900) {
            0 => (row, 7, ""),
            1 => (row, 1, "and so much more text that it has to wrap"),
            2 => (row, 1, "漢\r\n"),
            _ => (if row == 5 && random.usize(..100) > 0 { 4 } else { row }, 1, ""),
        };
        format!("\x1b[{row};{column}H{before}{text}{more}{after}\x1b[K")
    }

    fn program(random: &mut fastrand::Rng) -> Vec<u8> {
        let pieces = [
            "\x1b[31m",
            "\x1b[m",
            "\x1b[2J",
            "\x1b[4;9H",
            "\x1b[H",
            "\x1b[3;8r",
            "\x1b[r",
            "é漢",
            "\x1b[?1h",
            "\x1bM",
            "\x1b[?25l",
            "\x1b[?2004h",
            "\x1b]2;title\x07",
            "\r\n",
            "word ",
            "\x1b[K",
        ];
        let (mut text, mut alternate) = (String::new(), false);
        for _ in 0..random.usize(1..30) {
            match random.usize(..12) {
                0 => {
                    let lines = random.usize(..12_000);
                    text.extend((0..lines).map(|line| format!("{line} {}\r\n", "é".repeat(line % 47))));
                }
                2 => (0..random.usize(..3000)).for_each(|_| text += &row(random)),
                1 => {
                    alternate = !alternate;
                    text += if alternate { "\x1b[r\x1b[m\x1b[?1049h" } else { "\x1b[?1049l" };
                }
                _ => text += pieces[random.usize(..pieces.len())],
            }
        }
        text.into_bytes()
    }

    #[test]
    fn a_viewer_who_joins_at_any_byte_sees_what_one_who_saw_everything_does() {
        for seed in 0..60 {
            let mut random = fastrand::Rng::with_seed(seed);
            let bytes = program(&mut random);
            let unseen = random.usize(..=bytes.len().min(60));
            let (before, after) = bytes.split_at(bytes.len() - unseen);
            let mut output = Output::new(GRID);
            output.push(before);
            let (late, early) = (terminal(&[&output.replay(), after].concat()), terminal(&bytes));
            assert_eq!(late.screen().contents(), early.screen().contents(), "seed {seed}");
            assert_eq!(late.screen().state_formatted(), early.screen().state_formatted(), "seed {seed}");
            assert_eq!(late.screen().alternate_screen(), early.screen().alternate_screen(), "seed {seed}");
        }
    }

    #[test]
    fn rows_that_are_painted_over_are_skipped_without_a_trace() {
        let mut skipped = 0;
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let text: String = (0..random.usize(80..200)).map(|_| row(&mut random)).collect();
            skipped += usize::from(super::super::repaint::series(text.as_bytes(), GRID).painted_over > 0);
            let mut output = Output::new(GRID);
            output.push(text.as_bytes());
            let (late, early) = (terminal(&output.replay()), terminal(text.as_bytes()));
            assert_eq!(late.screen().state_formatted(), early.screen().state_formatted(), "seed {seed}");
        }
        assert!(skipped > 100, "{skipped}");
    }

    #[test]
    fn replay_keeps_the_margins_and_the_screen_under_a_full_screen_program() {
        let mut output = Output::new(GRID);
        output.push(b"$ vi\r\n\x1b[?1049htop\x1b[2;3r\x1b[2Hone\r\ntwo");
        let mut viewer = terminal(&output.replay());
        viewer.process(b"\r\nthree");
        assert_eq!(viewer.screen().contents(), "top\ntwo\nthree");
        viewer.process(b"\x1b[?1049l$ ");
        assert_eq!(viewer.screen().contents(), "$ vi\n$ ");
    }

    #[test]
    fn line_drawing_is_replayed_as_lines() {
        let mut output = Output::new(GRID);
        output.push(b"\x1b(0lqk\x1b(Blqk");
        assert_eq!(terminal(&output.replay()).screen().contents(), "┌─┐lqk");
    }

    #[test]
    fn noise_and_resizing_keep_the_output_bounded() {
        let mut random = fastrand::Rng::with_seed(1);
        let alphabet = "\x1b\x1b\x1b[[[]?;;0123456789HJKLMPSTXbdrhl@(\r\n\t\x08\x07 漢😀\u{301}".as_bytes();
        let mut output = Output::new(GRID);
        for _ in 0..400 {
            let noise: Vec<u8> = (0..2000).map(|_| alphabet[random.usize(..alphabet.len())]).collect();
            output.push(&noise);
            output.screen().resize(Grid::bounded(random.u64(..30), random.u64(..12)));
            output.replay();
        }
        let held = output.slice(0, usize::MAX);
        assert_eq!(held.size, 800_000);
        assert!((KEPT..=2 * KEPT).contains(&held.bytes.len()));
    }
}
