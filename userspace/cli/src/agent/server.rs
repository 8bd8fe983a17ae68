//! Serving one page over HTTP, on threads of its own, so that a scrape never waits for the optimizer.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

const MOST_CLIENTS: usize = 16;
const CLIENT_TIME: Duration = Duration::from_secs(2);

/// `None` once the server is to stop.
type Page = Mutex<Option<Arc<str>>>;

pub struct Server {
    address: SocketAddr,
    page: Arc<Page>,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    pub fn start(address: SocketAddr) -> Result<Self> {
        let failed = |error: io::Error| anyhow!("cannot serve metrics on {address}: {error}");
        let listener = TcpListener::bind(address).map_err(failed)?;
        let (address, page) = (listener.local_addr().map_err(failed)?, Arc::new(Mutex::new(Some("".into()))));
        let shared = Arc::clone(&page);
        let thread = std::thread::Builder::new().name("metrics".into()).spawn(move || serve(&listener, &shared));
        super::log::write(super::log::Level::Info, "listening", &format!("http://{address}/metrics"));
        Ok(Self { address, page, thread: Some(thread.map_err(failed)?) })
    }

    pub fn publish(&self, text: String) {
        *self.page.lock().unwrap_or_else(PoisonError::into_inner) = Some(text.into());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        *self.page.lock().unwrap_or_else(PoisonError::into_inner) = None;
        // A connection wakes the thread, which then frees the port.
        if TcpStream::connect_timeout(&self.address, CLIENT_TIME).is_ok() {
            let _ = self.thread.take().map(JoinHandle::join);
        }
    }
}

fn serve(listener: &TcpListener, page: &Page) {
    let clients = Arc::new(());
    loop {
        let accepted = listener.accept();
        let Some(text) = page.lock().unwrap_or_else(PoisonError::into_inner).clone() else { return };
        match accepted {
            Ok((stream, _)) if Arc::strong_count(&clients) <= MOST_CLIENTS => {
                let place = Arc::clone(&clients);
                // A client that gets no answer asks again.
                let _ = std::thread::Builder::new().spawn(move || (answer(stream, &text).is_ok(), drop(place)));
            }
            Ok(_) => {}
            Err(_) => std::thread::sleep(CLIENT_TIME / 20),
        }
    }
}

fn answer(mut stream: TcpStream, text: &str) -> io::Result<()> {
    stream.set_read_timeout(Some(CLIENT_TIME)).and_then(|()| stream.set_write_timeout(Some(CLIENT_TIME)))?;
    let (began, mut bytes, mut len) = (Instant::now(), [0; 8192], 0);
    let (status, body) = loop {
        let read = stream.read(&mut bytes[len..])?;
        len += read;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        let parsed = request.parse(&bytes[..len]).map(|status| status.is_complete());
        match (parsed, request.method, request.path.and_then(|path| path.split('?').next())) {
            (Ok(true), Some("GET"), Some("/metrics")) => break ("200 OK", text),
            (Ok(true), ..) => break ("404 Not Found", "only GET /metrics is served\n"),
            (Ok(false), ..) if read > 0 && began.elapsed() < CLIENT_TIME => {}
            _ => break ("400 Bad Request", ""),
        }
    };
    let kind = if status == "200 OK" { super::metrics::CONTENT_TYPE } else { "text/plain" };
    let headers = format!("Content-Type: {kind}\r\nContent-Length: {}\r\nConnection: close", body.len());
    stream.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}").as_bytes())
}
