//! Who is served.

use cuesta_server::Access;

use crate::*;

fn serve_for(change: impl FnOnce(&mut Access)) -> Server {
    let mut settings = settings();
    change(&mut settings.access);
    serve_with(settings, Script::new("a"))
}

fn response(server: &Server, line: &str, headers: &str) -> String {
    Exchange::with_headers(server.address(), line, headers, request(json!({})).to_string().as_bytes()).rest()
}

fn status(server: &Server, line: &str, headers: &str) -> u16 {
    response(server, line, headers).split(' ').nth(1).unwrap().parse().unwrap()
}

#[test]
fn a_key_is_needed_everywhere_but_for_health() {
    let server = serve_for(|access| ["one", "two"].into_iter().for_each(|key| access.add_key(key)));
    let cases = [
        ("Authorization: Bearer one", 200),
        ("authorization: bearer  two", 200),
        ("X-Api-Key: two\r\nAuthorization: Bearer stale", 200),
        ("X-Api-Key: one\r\nHost: models.example\r\nOrigin: https://chat.example", 200),
        ("Authorization: Bearer on", 401),
        ("Authorization: Basic one", 401),
        ("X-Api-Key:", 401),
        ("Accept: */*", 401),
    ];
    for line in ["POST /v1/chat/completions", "POST /v1/messages", "GET /metrics", "GET /slots", "GET /v1/models"] {
        for (headers, expected) in cases {
            assert_eq!(status(&server, line, headers), expected, "{line} {headers}");
        }
    }
    assert!(
        response(&server, "POST /v1/messages", "X-Api-Key: no").contains(r#"{"type":"error","error":{"type":"auth"#)
    );
    assert_eq!(
        (get(&server, "/health").1["api_key"].take(), status(&server, "HEAD /", "Accept: */*")),
        (json!(true), 200)
    );
}

#[test]
fn with_no_key_only_this_machines_names_and_pages_are_served() {
    let server = serve_for(|access| {
        access.allowed_hosts = vec!["Tower.lan".into()];
        access.trusted_origins = vec!["https://proxy.example/".into()];
    });
    for host in
        ["localhost:8080", "LOCALHOST.", "[::1]:80", "[::1]", "192.168.1.5:1", "tower.lan:8080", "host.docker.internal"]
    {
        assert_eq!(status(&server, "GET /v1/models", &format!("Host: {host}")), 200, "{host}");
    }
    for host in ["other.example", "localhost.other.example", "127.0.0.1.other.example:8080", "é"] {
        assert_eq!(status(&server, "GET /health", &format!("Host: {host}")), 403, "{host}");
    }
    let origins =
        [("http://localhost:1", 200), ("https://proxy.example", 200), ("http://localhost:2", 403), ("null", 403)];
    for (origin, expected) in origins {
        let headers = format!("Host: localhost:1\r\nOrigin: {origin}");
        assert_eq!(status(&server, "POST /v1/chat/completions", &headers), expected, "{origin}");
        assert!(!response(&server, "OPTIONS /v1/messages", &headers).contains("access-control"));
    }
}

#[test]
fn only_listed_origins_may_read_replies() {
    let server = serve_for(|access| {
        access.add_key("one");
        access.cors_origins = vec!["https://chat.example".into()];
    });
    let asked = "Origin: https://chat.example\r\nAccess-Control-Request-Headers: x-api-key";
    let preflight = response(&server, "OPTIONS /v1/messages", asked);
    assert!(
        preflight.contains(" 204 ") && preflight.contains("access-control-allow-headers: x-api-key"),
        "{preflight}"
    );
    let allowed = "access-control-allow-origin: https://chat.example";
    assert!(response(&server, "POST /v1/messages", "Origin: https://chat.example\r\nX-Api-Key: one").contains(allowed));
    assert_eq!(status(&server, "POST /v1/messages", asked), 401);
    assert!(
        !response(&server, "POST /v1/messages", "Origin: https://b.example\r\nX-Api-Key: one")
            .contains("access-control")
    );
}

#[test]
fn a_client_elsewhere_administers_only_with_a_key_or_by_the_owners_choice() {
    let (open, elsewhere) = (serve_for(|_| {}), "X-Forwarded-For: 192.0.2.1\r\nX-Api-Key: one");
    let allowing = [serve_for(|access| access.add_key("one")), serve_for(|access| access.keyless_on_purpose = true)];
    for path in
        ["/load", "/v1/unload", "/models/load", "/models/unload", "/vram", "/calibrate", "/slots/0?action=erase"]
    {
        let line = format!("POST {path}");
        assert_eq!(status(&open, &line, elsewhere), 403, "{path}");
        assert_ne!(status(&open, &line, "Accept: */*"), 403, "{path}");
        assert!(allowing.iter().all(|server| status(server, &line, elsewhere) != 403), "{path}");
    }
    for line in ["GET /vram", "GET /slots", "POST /v1/chat/completions"] {
        assert_ne!(status(&open, line, elsewhere), 403, "{line}");
    }
}
