//! `/metrics`, in Prometheus's text format.

use std::fmt::Write;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use clap::ValueEnum;
use utoipa_axum::routes;

use crate::api::Routes;
use crate::nodes::{NodeView, Status};
use crate::people::{Access, Caller};
use crate::plane::Plane;

type Reading = fn(&NodeView) -> Option<f64>;

const NODE_METRICS: [(&str, &str, Reading); 11] = [
    ("up", "Whether the node is online.", |node| Some(u8::from(node.status == Status::Online).into())),
    ("clone", "Whether two boards have used its credentials.", |node| Some(u8::from(node.clone).into())),
    ("last_seen_timestamp_seconds", "When it was last heard.", |node| Some((node.last_seen?.0 / 1000) as f64)),
    ("link_bytes_total", "WebSocket bytes both ways on its present link.", |node| Some(node.link_bytes? as f64)),
    ("uptime_seconds", "Its uptime at its last report.", |node| Some(node.health.as_ref()?.uptime.into())),
    ("load1", "Its one-minute load average.", |node| Some(node.health.as_ref()?.load)),
    ("memory_free_bytes", "Its available RAM.", |node| Some(node.health.as_ref()?.ram_free as f64)),
    ("memory_size_bytes", "All its RAM.", |node| Some(node.health.as_ref()?.ram_total as f64)),
    ("flash_free_bytes", "Free space where its state lives.", |node| Some(node.health.as_ref()?.flash_free as f64)),
    ("tmp_free_bytes", "Free space in its /tmp.", |node| Some(node.health.as_ref()?.tmp_free as f64)),
    ("clock_error_seconds", "How far its clock is ahead.", |node| Some(node.health.as_ref()?.clock_error as f64)),
];

pub fn routes() -> Routes {
    Routes::new().routes(routes!(metrics))
}

/// The nodes that the token may view. An admin's also shows jobs and backups.
#[utoipa::path(get, path = "/metrics", responses((status = 200, body = String, content_type = "text/plain")))]
async fn metrics(caller: Caller, State(plane): State<&'static Plane>) -> impl IntoResponse {
    let views = plane.nodes.all().into_iter().map(|node| NodeView::of(&node, caller.access(plane, &node)));
    let mut nodes: Vec<_> = views.filter(|view| view.access > Access::None).collect();
    nodes.sort_by(|a, b| a.name.cmp(&b.name));
    let named: Vec<_> = nodes.iter().map(|node| label("node", &node.name)).collect();
    let mut page = String::new();

    let counts = Status::value_variants().iter().map(|&status| {
        (label("status", &name_of(status)), nodes.iter().filter(|node| node.status == status).count() as f64)
    });
    family(&mut page, "nodes", "Nodes by status.", counts);
    family(&mut page, "node_info", "What each node is.", nodes.iter().map(|node| (info(node), 1.0)));
    for (name, help, reading) in NODE_METRICS {
        let samples = named.iter().zip(&nodes).filter_map(|(labels, node)| Some((labels, reading(node)?)));
        family(&mut page, &format!("node_{name}"), help, samples);
        // A large fleet takes a while, and terminals share this thread.
        smol::future::yield_now().await;
    }
    if caller.admin().is_ok() {
        let queued = plane.fleet.jobs.queued() as f64;
        family(&mut page, "queued_commands", "Commands that wait for a node to return.", [("", queued)]);
        let last = super::backup::last_scheduled(plane).map(|at| ("", (at.0 / 1000) as f64));
        family(&mut page, "last_backup_timestamp_seconds", "When a scheduled backup last succeeded.", last);
    }
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page)
}

fn name_of(status: Status) -> String {
    status.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

fn info(node: &NodeView) -> String {
    let labels = [
        label("node", &node.name),
        label("id", &node.id),
        label("status", &name_of(node.status)),
        label("tags", &node.tags.join(",")),
        label("model", node.model.as_deref().unwrap_or_default()),
        label("firmware", node.firmware.as_deref().unwrap_or_default()),
        label("agent_version", &node.agent_version),
    ];
    labels.join(",")
}

fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", limpet_link::printable(value).replace('\\', "\\\\").replace('"', "\\\""))
}

fn family(page: &mut String, name: &str, help: &str, samples: impl IntoIterator<Item = (impl AsRef<str>, f64)>) {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    let _ = write!(page, "# HELP limpet_{name} {help}\n# TYPE limpet_{name} {kind}\n");
    for (labels, value) in samples {
        let _ = match labels.as_ref() {
            "" => writeln!(page, "limpet_{name} {value}"),
            labels => writeln!(page, "limpet_{name}{{{labels}}} {value}"),
        };
    }
}
