//! Keeps the user's name out of the report. Findings name no path themselves, but a driver's message may.

pub struct Names {
    home: Option<String>,
    users: Vec<String>,
}

impl Names {
    pub fn of_this_user() -> Names {
        let users = ["USER", "USERNAME", "LOGNAME", "SUDO_USER"].iter().filter_map(|name| std::env::var(name).ok());
        let home = std::env::home_dir().map(|home| home.display().to_string());
        Names { home: home.filter(|home| home.len() > 1), users: users.filter(|user| !user.is_empty()).collect() }
    }

    /// A name counts only as a part of a path, since a user may be called `card`.
    pub fn remove_from(&self, text: &str) -> String {
        let mut text = self.home.as_ref().map_or(text.into(), |home| text.replace(home, "~"));
        for (user, slash) in self.users.iter().flat_map(|user| ['/', '\\'].map(|slash| (user, slash))) {
            text = text.replace(&format!("{slash}{user}{slash}"), &format!("{slash}USER{slash}"));
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_name_leaves_paths_and_other_words_stay() {
        let names = Names { home: Some("/home/card".into()), users: vec!["card".into()] };
        let text = names.remove_from(r"the card: /home/card/a.so, /media/card/b.so, C:\Users\card\c.dll");
        assert_eq!(text, r"the card: ~/a.so, /media/USER/b.so, C:\Users\USER\c.dll");
    }
}
