//! Whose certificates are trusted.

use std::io;
use std::path::Path;

use ureq::tls::{Certificate, PemItem, RootCerts, parse_pem};

/// The system's, unless `SSL_CERT_FILE` names others.
pub(crate) fn trusted() -> RootCerts {
    // Elsewhere the system's verifier reads the variable itself, and `SSL_CERT_DIR` too.
    let is_left_to_us = cfg!(any(windows, target_os = "macos"));
    let named = std::env::var_os("SSL_CERT_FILE").filter(|path| is_left_to_us && !path.is_empty());
    let Some(path) = named else { return RootCerts::PlatformVerifier };
    read(path.as_ref()).map(RootCerts::from).unwrap_or_else(|error| {
        tracing::warn!("trusting the system's certificates, as SSL_CERT_FILE names {}: {error}", path.display());
        RootCerts::PlatformVerifier
    })
}

fn read(path: &Path) -> io::Result<Vec<Certificate<'static>>> {
    let bytes = std::fs::read(path)?;
    let mut certificates = Vec::new();
    for item in parse_pem(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes)) {
        if let PemItem::Certificate(certificate) = item.map_err(io::Error::other)? {
            certificates.push(certificate);
        }
    }
    if certificates.is_empty() { Err(io::Error::other("it holds none in the PEM format")) } else { Ok(certificates) }
}

#[test]
fn a_bundle_is_read_as_windows_saves_it_and_another_file_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let contents = |text: &str| {
        std::fs::write(file.path(), text).unwrap();
        read(file.path()).map(|all| all.iter().map(|one| one.der().to_vec()).collect::<Vec<_>>())
    };
    let block = |base64| format!("-----BEGIN CERTIFICATE-----\r\n{base64}\r\n-----END CERTIFICATE-----\r\n");
    let bundle = format!("\u{feff}{}# Second\r\n{}", block("b25l"), block("dHdv"));
    assert_eq!(contents(&bundle).unwrap(), [b"one", b"two"]);
    assert!(contents("plain text").unwrap_err().to_string().contains("PEM"));
    assert!(contents(&block("!")).is_err());
}
