//! Every route, and the OpenAPI document that is generated from them.

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::from_fn_with_state;
use axum::routing::get;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{ComponentsBuilder, Info, OpenApiBuilder};
use utoipa_axum::router::OpenApiRouter;

use crate::plane::Plane;
use crate::server::ApiError;
use crate::{console, events, nodes, panes, people, webproxy};

pub type Routes = OpenApiRouter<&'static Plane>;

/// The largest JSON body.
const MAX_BODY: usize = 1 << 20;

fn routes() -> Routes {
    let token = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    let document = OpenApiBuilder::new()
        .info(Info::new("Limpet", env!("CARGO_PKG_VERSION")))
        .components(Some(ComponentsBuilder::new().security_scheme("token", token).build()))
        .security(Some([SecurityRequirement::new("token", [""; 0])]));
    Routes::with_openapi(document.build())
        .merge(events::routes())
        .merge(crate::fleet::routes())
        .merge(nodes::routes())
        .merge(panes::routes())
        .merge(people::routes())
        .merge(crate::ssh::routes())
        .merge(webproxy::routes())
        .merge(crate::updates::routes())
}

pub fn router(plane: &'static Plane) -> Router {
    // Built again for each request, since an idle plane has no use for it.
    let document =
        || async { ([(CONTENT_TYPE, "application/json")], routes().into_openapi().to_json().unwrap_or_default()) };
    Router::from(routes())
        .route("/api/openapi.json", get(document))
        .merge(console::routes())
        .fallback(|| async { ApiError::not_found("no such route; /api/openapi.json lists them") })
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .layer(from_fn_with_state(plane, people::guard::guard))
        .layer(from_fn_with_state(plane, webproxy::by_name))
        .with_state(plane)
}
