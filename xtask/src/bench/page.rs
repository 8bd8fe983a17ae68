//! The text of the results page: one machine, and a section for each benchmark.

const INTRODUCTION: &str = "\
# Results

`cargo xtask bench` writes this page, and `cargo xtask bench SECTION...` measures some sections again and keeps the rest.
`reopt` has its default settings unless a method says otherwise. A *twin* is an untouched process of the same program that
does the same work. Every figure is from this machine:";
const HEADING: &str = "\n## ";
const UNMEASURED: &str = "Not measured on this machine.";

pub struct Page {
    machine: String,
    /// Titles and texts.
    sections: Vec<(&'static str, String)>,
}

impl Page {
    pub fn new(machine: String) -> Self {
        Self { machine, sections: Vec::new() }
    }

    /// Adds a section that says how to measure it.
    pub fn declare(&mut self, title: &'static str, command: &str) {
        self.sections.push((title, format!("{UNMEASURED} `{command}` measures it.")));
    }

    pub fn set(&mut self, title: &str, text: String) {
        if let Some(section) = self.sections.iter_mut().find(|section| section.0 == title) {
            section.1 = text;
        }
    }

    /// Takes over the sections of an earlier page, if that describes the same machine. Says whether it does.
    pub fn keep(&mut self, earlier: &str) -> bool {
        let mut parts = earlier.split(HEADING);
        if !parts.next().is_some_and(|top| top.contains(&self.machine)) {
            return false;
        }
        for (title, text) in parts.filter_map(|part| part.split_once('\n')) {
            if !text.trim().starts_with(UNMEASURED) {
                self.set(title.trim(), text.trim().to_owned());
            }
        }
        true
    }

    pub fn render(&self) -> String {
        let sections = self.sections.iter().map(|(title, text)| format!("{HEADING}{title}\n\n{text}\n"));
        format!("{INTRODUCTION}\n\n{}\n{}", self.machine, sections.collect::<String>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blank(machine: &str) -> Page {
        let mut page = Page::new(format!("| Processor | {machine} |"));
        ["Speed", "Stops", "Kills"].into_iter().for_each(|title| page.declare(title, &format!("measure {title}")));
        page
    }

    fn earlier() -> String {
        let mut page = blank("one");
        page.set("Speed", "| old | 1.1x |\n\n**Method:** pairs.".into());
        page.set("Stops", "7 stops".into());
        page.render()
    }

    #[test]
    fn measuring_one_section_keeps_the_others() {
        let mut page = blank("one");
        assert!(page.keep(&earlier()));
        assert_eq!(page.render(), earlier());
        page.set("Stops", "3 stops".into());
        assert_eq!(page.render(), earlier().replace("7 stops", "3 stops"));
        assert!(page.render().ends_with("## Kills\n\nNot measured on this machine. `measure Kills` measures it.\n"));
    }

    #[test]
    fn figures_from_another_machine_are_dropped() {
        let mut page = blank("two");
        assert!(!page.keep(&earlier()));
        assert_eq!(page.render(), blank("two").render());
    }
}
