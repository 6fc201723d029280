//! The grid that viewers share as they come and go.

use limpet_wire::grid::{Grid, Viewer, shared};

fn typist(cols: u16, rows: u16) -> Viewer {
    Viewer { size: Grid { cols, rows }, visible: true, can_type: true, pinned: false }
}

fn grid_of(viewers: &[Viewer]) -> Option<(u16, u16)> {
    shared(viewers.iter().copied()).map(|grid| (grid.cols, grid.rows))
}

#[test]
fn typists_share_the_smallest_of_each_axis() {
    assert_eq!(grid_of(&[typist(120, 30), typist(80, 50)]), Some((80, 30)));
}

#[test]
fn watchers_hidden_tabs_and_slivers_count_only_when_nobody_better_is_there() {
    let watcher = Viewer { can_type: false, ..typist(60, 20) };
    let hidden = Viewer { visible: false, ..typist(40, 10) };
    assert_eq!(grid_of(&[typist(120, 40), watcher, hidden, typist(19, 40)]), Some((120, 40)));
    assert_eq!(grid_of(&[watcher, hidden, typist(19, 40)]), Some((60, 20)));
    assert_eq!(grid_of(&[hidden, typist(19, 40)]), Some((40, 10)));
    assert_eq!(grid_of(&[typist(19, 40), typist(100, 4)]), Some((100, 40)));
}

#[test]
fn a_pinned_viewer_wins() {
    assert_eq!(grid_of(&[typist(80, 24), Viewer { pinned: true, ..typist(200, 60) }]), Some((200, 60)));
}

#[test]
fn without_a_size_the_pane_is_left_alone() {
    assert_eq!(grid_of(&[]), None);
    assert_eq!(grid_of(&[typist(0, 24), typist(80, 0)]), None);
}

#[test]
fn the_order_of_arrival_does_not_matter() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..1000 {
        let mut viewers: Vec<_> = (0..random.usize(..6))
            .map(|_| Viewer {
                size: Grid { cols: random.u16(..60), rows: random.u16(..15) },
                visible: random.bool(),
                can_type: random.bool(),
                pinned: random.u8(..8) == 0,
            })
            .collect();
        let before = grid_of(&viewers);
        random.shuffle(&mut viewers);
        assert_eq!(grid_of(&viewers), before);
    }
}
