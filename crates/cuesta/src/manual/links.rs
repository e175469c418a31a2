//! Every link in the manual, and every page that the code names, leads somewhere.

use std::path::{Path, PathBuf};

use super::{anchor, in_repository, read};

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

fn is_page(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending == "md")
}

/// The lines outside blocks of code.
fn prose(page: &str) -> impl Iterator<Item = &str> {
    page.split("\n```").step_by(2).flat_map(str::lines)
}

fn leads_somewhere(page: &Path, link: &str) -> bool {
    let (file, heading) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.into() } else { page.with_file_name(file) };
    let is_it = |line: &str| line.starts_with('#') && anchor(line.trim_start_matches(['#', ' '])) == heading;
    target.exists() && (heading.is_empty() || prose(&read(&target)).any(is_it))
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut pages = files_in(&in_repository("docs"));
    let others = ["README.md", "CHANGELOG.md", "bench/README.md", "fuzz/README.md", "tests/fixtures/README.md"];
    pages.extend(others.map(in_repository));
    let mut broken = Vec::new();
    for page in pages.iter().filter(|path| is_page(path)) {
        let text = read(page);
        let links = prose(&text).flat_map(|line| line.split("](").skip(1)).filter_map(|rest| rest.split(')').next());
        let dead = links.filter(|link| !link.contains("://") && !leads_somewhere(page, link));
        broken.extend(dead.map(|link| format!("{}: {link}", page.display())));
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn every_page_that_the_code_names_exists() {
    let mut broken = Vec::new();
    for file in ["crates", "scripts", "packaging"].iter().flat_map(|folder| files_in(&in_repository(folder))) {
        let Ok(text) = std::fs::read_to_string(&file) else { continue };
        for (start, _) in text.match_indices("docs/") {
            let name = text[start..].split(|letter: char| !letter.is_alphanumeric() && !"/-.".contains(letter)).next();
            let page = Path::new(name.unwrap().trim_end_matches('.'));
            if is_page(page) && !in_repository(page).exists() {
                broken.push(format!("{}: {}", file.display(), page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
