//! The keeper's screen model, which parses whatever a pane's program prints.
#![no_main]

#[allow(dead_code)]
#[path = "../../agent-lite/src/keeper/screen.rs"]
mod screen;

#[path = "../../agent-lite/src/keeper/repaint.rs"]
mod repaint;

use limpet_wire::grid::Grid;
use screen::Screen;

// The byte 0xff never occurs in UTF-8. Here the two bytes after it are a new size.
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut screen, mut unread) = (Screen::new(Grid { cols: 12, rows: 5 }), Vec::new());
    for (index, mut piece) in input.split(|&byte| byte == 0xff).enumerate() {
        if index > 0
            && let Some(&[cols, rows]) = piece.split_off(..2)
        {
            screen.resize(Grid::bounded((cols % 32).into(), (rows % 16).into()));
        }
        unread.extend(piece);
        unread.drain(..screen.feed(&unread, 1024));
        let (Grid { cols, rows }, (x, y)) = (screen.grid(), screen.cursor());
        assert!(x < cols && y < rows);
    }
    assert!(!screen.title().contains(char::is_control));
    assert!(screen.capture().lines().count() <= screen.grid().rows.into());
    assert!(screen.history(input, 3).lines().count() <= 3);
    let replay = screen.replay();
    assert_eq!(Screen::new(screen.grid()).feed(replay.as_bytes(), 0), replay.len(), "a replay ends mid-sequence");
});
