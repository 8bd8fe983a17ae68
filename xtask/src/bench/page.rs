//! The text of the results page: a section for each benchmark.

const INTRODUCTION: &str = "\
# Results

`cargo xtask bench` writes this page, and `cargo xtask bench SECTION...` measures some sections again and keeps the rest.
`reopt` has its default settings unless a method says otherwise. A *twin* is an untouched process of the same program that
does the same work. Gains depend on the processor, so each section names its machine.
";
const HEADING: &str = "\n## ";
const UNMEASURED: &str = "Not measured.";

#[derive(Default)]
pub struct Page {
    /// Titles and texts.
    sections: Vec<(&'static str, String)>,
}

impl Page {
    /// Adds a section that says how to measure it.
    pub fn declare(&mut self, title: &'static str, command: &str) {
        self.sections.push((title, format!("{UNMEASURED} `{command}` measures it.")));
    }

    pub fn set(&mut self, title: &str, text: String) {
        if let Some(section) = self.sections.iter_mut().find(|section| section.0 == title) {
            section.1 = text;
        }
    }

    /// Takes over the measured sections of an earlier page.
    pub fn keep(&mut self, earlier: &str) {
        for (title, text) in earlier.split(HEADING).skip(1).filter_map(|part| part.split_once('\n')) {
            if !text.trim().starts_with(UNMEASURED) {
                self.set(title.trim(), text.trim().to_owned());
            }
        }
    }

    pub fn render(&self) -> String {
        let sections = self.sections.iter().map(|(title, text)| format!("{HEADING}{title}\n\n{text}\n"));
        format!("{INTRODUCTION}{}", sections.collect::<String>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blank() -> Page {
        let mut page = Page::default();
        ["Speed", "Stops", "Kills"].into_iter().for_each(|title| page.declare(title, &format!("measure {title}")));
        page
    }

    #[test]
    fn measuring_one_section_keeps_the_others() {
        let mut earlier = blank();
        earlier.set("Speed", "| old | 1.1x |\n\n**Method:** pairs.\n\n**Machine:** another.".into());
        earlier.set("Stops", "7 stops".into());
        let earlier = earlier.render();

        let mut page = blank();
        page.keep(&earlier);
        assert_eq!(page.render(), earlier);
        page.set("Stops", "3 stops".into());
        assert_eq!(page.render(), earlier.replace("7 stops", "3 stops"));
        assert!(page.render().ends_with("## Kills\n\nNot measured. `measure Kills` measures it.\n"));
    }
}
