//! The one grid that a pane's viewers share.

use serde::{Deserialize, Serialize};

json_struct! {
    #[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
    pub struct Grid {
        cols "cols": u16,
        rows "rows": u16,
    }
}

impl Grid {
    pub const DEFAULT: Self = Self { cols: 80, rows: 24 };
    /// A board models the screen in RAM, so it is bounded.
    pub const MAX: Self = Self { cols: 500, rows: 250 };

    /// The nearest grid that a board will model.
    pub fn bounded(cols: u64, rows: u64) -> Self {
        let bound = |size: u64, most: u16| size.clamp(2, most.into()) as u16;
        Self { cols: bound(cols, Self::MAX.cols), rows: bound(rows, Self::MAX.rows) }
    }

    fn is_usable(self) -> bool {
        self.cols >= 20 && self.rows >= 5
    }

    fn per_axis(self, other: Self, pick: fn(u16, u16) -> u16) -> Self {
        Self { cols: pick(self.cols, other.cols), rows: pick(self.rows, other.rows) }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Viewer {
    pub size: Grid,
    pub visible: bool,
    pub can_type: bool,
    pub pinned: bool,
}

/// Picks the grid, whatever the viewers' order. `None` leaves the pane as it is.
pub fn shared(viewers: impl Iterator<Item = Viewer> + Clone) -> Option<Grid> {
    let sized = viewers.filter(|viewer| viewer.size.cols > 0 && viewer.size.rows > 0);
    let sizes = |wanted: fn(&Viewer) -> bool| sized.clone().filter(wanted).map(|viewer| viewer.size);
    let smallest = |a: Grid, b| a.per_axis(b, u16::min);
    let groups: [fn(&Viewer) -> bool; 3] =
        [|viewer| viewer.visible && viewer.can_type, |viewer| viewer.visible, |_| true];
    sizes(|viewer| viewer.pinned)
        .reduce(smallest)
        .or_else(|| groups.iter().find_map(|&group| sizes(group).filter(|size| size.is_usable()).reduce(smallest)))
        .or_else(|| groups.iter().find_map(|&group| sizes(group).reduce(|a, b| a.per_axis(b, u16::max))))
}
