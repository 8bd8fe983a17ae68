//! `reopt top`: the terminal, the keys and the clock. `view` decides what is on the screen.

mod view;

use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use crossterm::style::{Color, ContentStyle, PrintStyledContent, Stylize};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use reopt_controller::status;
use reopt_process::{Events, Process, Wake};

use self::view::{Look, View};
use crate::services::{Loads, Services};

const REFRESH: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Arguments {
    /// Show only this process
    #[arg(short, long, value_parser = clap::value_parser!(i32).range(1..))]
    pid: Option<i32>,
}

/// Holds the terminal in raw mode on its other screen, until dropped.
struct Screen;

impl Screen {
    fn take() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let screen = Self;
        execute!(io::stdout(), terminal::EnterAlternateScreen, terminal::DisableLineWrap, cursor::Hide)?;
        Ok(screen)
    }

    fn draw(&self, view: &View) -> io::Result<()> {
        let (width, height) = terminal::size().ok().filter(|&(width, _)| width > 0).unwrap_or((80, 24));
        let mut frame = Vec::new();
        for (y, (look, text)) in (0..height).zip(view.lines(width.into(), height.into())) {
            let plain = ContentStyle::new();
            let style = match look {
                Look::Plain => plain,
                Look::Title => plain.bold(),
                Look::Heading => plain.reverse(),
                Look::Chosen => plain.bold().with(Color::DarkGreen),
                Look::Alarm => plain.with(Color::DarkRed),
            };
            queue!(frame, cursor::MoveTo(0, y), Clear(ClearType::CurrentLine), PrintStyledContent(style.apply(text)))?;
        }
        io::stdout().write_all(&frame).and_then(|()| io::stdout().flush())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // The terminal may be gone.
        let _ = execute!(io::stdout(), cursor::Show, terminal::EnableLineWrap, terminal::LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let input = io::stdin();
    ensure!(input.is_terminal() && io::stdout().is_terminal(), "top needs a terminal: use `reopt status` instead");
    let read = || match arguments.pid {
        Some(pid) => status::of(pid).map(|status| (Vec::from_iter(status), Vec::new())),
        None => status::all(),
    };
    let (processes, _) = read()?;
    let (events, own) = (Events::catch_signals()?, Process::open(std::process::id() as i32)?);
    let mut loads = Loads::default();
    loads.measure(processes);
    std::thread::sleep(REFRESH / 2);
    let (screen, mut view) = (Screen::take()?, View::default());
    loop {
        let (processes, problems) = read().unwrap_or_else(|problem| (Vec::new(), vec![problem]));
        view.show(
            Services::of(loads.measure(processes), &status::bulletins()),
            problems.first().map(ToString::to_string),
        );
        view.sample_chosen();
        screen.draw(&view)?;
        if events.wait(&own, &[input.as_fd()], REFRESH) == Wake::Quit {
            return Ok(ExitCode::SUCCESS);
        }
        while event::poll(Duration::ZERO)? {
            let Event::Key(key) = event::read()? else { continue };
            match key.code {
                KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return Ok(ExitCode::SUCCESS),
                KeyCode::Char('q') | KeyCode::Esc => return Ok(ExitCode::SUCCESS),
                KeyCode::Up | KeyCode::Char('k') => view.step(-1),
                KeyCode::Down | KeyCode::Char('j') => view.step(1),
                KeyCode::PageUp => view.step(-10),
                KeyCode::PageDown => view.step(10),
                _ => {}
            }
        }
    }
}
