//! Asciicast v2: a JSON header line, then a JSON line for each event.

use serde_json::json;

#[derive(Default)]
pub struct Cast {
    /// The start of a character that the last chunk cut in two.
    unfinished: Vec<u8>,
}

impl Cast {
    pub fn header(cols: u16, rows: u16, started: u64) -> String {
        format!("{}\n", json!({"version": 2, "width": cols, "height": rows, "timestamp": started}))
    }

    pub fn resize(seconds: f64, cols: u16, rows: u16) -> String {
        event(seconds, "r", &format!("{cols}x{rows}"))
    }

    pub fn output(&mut self, seconds: f64, bytes: &[u8]) -> String {
        self.unfinished.extend_from_slice(bytes);
        let tail = self.unfinished.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_continue = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let rest = self.unfinished.split_off(self.unfinished.len() - if may_continue { tail.len() } else { 0 });
        let whole = std::mem::replace(&mut self.unfinished, rest);
        event(seconds, "o", &String::from_utf8_lossy(&whole))
    }
}

fn event(seconds: f64, code: &str, data: &str) -> String {
    format!("{}\n", json!([(seconds * 1e3).round() / 1e3, code, data]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_survives_being_cut_anywhere() {
        let bytes = ["é€\x1b[0m🐚\"".as_bytes(), b"\xff\r\n"].concat();
        for size in 1..=bytes.len() {
            let mut cast = Cast::default();
            let read = |line: String| serde_json::from_str::<(f64, String, String)>(&line).unwrap().2;
            let text: String = bytes.chunks(size).map(|chunk| read(cast.output(0.5, chunk))).collect();
            assert_eq!(text, String::from_utf8_lossy(&bytes));
        }
    }
}
