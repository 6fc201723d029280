//! A board's cookies, kept on the plane.
//!
//! A browser shares cookies between the ports of one host, so there any board could read and plant another's.

use axum::http::HeaderValue;
use cookie::Cookie;
use cookie::time::OffsetDateTime;

const MAX_COOKIES: usize = 32;
const MAX_COOKIE_BYTES: usize = 4096;

#[derive(Default)]
pub struct Jar(Vec<Cookie<'static>>);

impl Jar {
    /// Takes a `Set-Cookie` value from the answer to a request for `path`.
    pub fn keep(&mut self, header: &HeaderValue, path: &str) {
        let text = header.to_str().ok().filter(|text| text.len() <= MAX_COOKIE_BYTES);
        let Some(Ok(mut cookie)) = text.map(|text| Cookie::parse(text.to_owned())) else { return };
        if !cookie.path().is_some_and(|path| path.starts_with('/')) {
            let folder = path.rsplit_once('/').map(|(folder, _)| folder).filter(|folder| !folder.is_empty());
            cookie.set_path(folder.unwrap_or("/").to_owned());
        }
        // `Expires` is by the board's clock, which may say 1970, so it counts only as a way to delete.
        let long_ago = cookie.expires_datetime().is_some_and(|at| at.unix_timestamp() <= 10);
        let expires = cookie.max_age().and_then(|age| OffsetDateTime::now_utc().checked_add(age));
        cookie.set_expires(expires);
        self.0.retain(|old| (old.name(), old.path()) != (cookie.name(), cookie.path()));
        if cookie.value().is_empty() || long_ago && expires.is_none() {
            return;
        }
        if self.0.len() == MAX_COOKIES {
            self.0.remove(0);
        }
        self.0.push(cookie);
    }

    pub fn forget(&mut self, name: &str) {
        self.0.retain(|cookie| cookie.name() != name);
    }

    /// The `name=value` pairs for a request, longest path first.
    pub fn pairs(&self, path: &str) -> Vec<String> {
        let applies = |cookie: &&Cookie| {
            let scope = cookie.path().unwrap_or("/");
            let rest = path.strip_prefix(scope);
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/') || scope.ends_with('/'))
                && cookie.expires_datetime().is_none_or(|at| at > OffsetDateTime::now_utc())
        };
        let mut cookies: Vec<_> = self.0.iter().filter(applies).collect();
        cookies.sort_by_key(|cookie| std::cmp::Reverse(cookie.path().map(str::len)));
        cookies.iter().map(|cookie| cookie.stripped().to_string()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn jar(headers: &[&str]) -> Jar {
        let mut jar = Jar::default();
        headers.iter().for_each(|header| jar.keep(&header.parse().unwrap(), "/cgi-bin/luci"));
        jar
    }

    #[test]
    fn paths_scope_cookies() {
        let jar = jar(&["a=1; Path=/", "b=2; path=/cgi-bin/luci/; HttpOnly", "c=3"]);
        assert_eq!(jar.pairs("/cgi-bin/luci/admin"), ["b=2", "c=3", "a=1"]);
        assert_eq!(jar.pairs("/cgi-binary"), ["a=1"]);
    }

    #[test]
    fn a_board_deletes_cookies_but_its_wrong_clock_does_not() {
        let set = ["a=1", "b=1", "c=1", "d=1; Expires=Sat, 01 Jan 2000 01:00:00 GMT"];
        let delete = ["a=", "b=x; Max-Age=0", "c=x; Expires=Thu, 01 Jan 1970 00:00:00 GMT"];
        assert_eq!(jar(&[&set[..], &delete].concat()).pairs("/cgi-bin/"), ["d=1"]);
    }

    #[test]
    fn the_jar_is_bounded() {
        let headers: Vec<String> = (0..100).map(|n| format!("c{n}=1; Max-Age=9223372036854775807")).collect();
        assert_eq!(jar(&headers.iter().map(String::as_str).collect::<Vec<_>>()).0.len(), MAX_COOKIES);
    }
}
