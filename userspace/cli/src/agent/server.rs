//! Serving one page over HTTP, on a thread of its own, so that a scrape never waits for the optimizer.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Result, anyhow};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use super::background::Background;

const MOST_CLIENTS: usize = 16;
const MOST_REQUEST_BYTES: usize = 8192;
/// To ask, and to read the answer.
const CLIENT_TIME: Duration = Duration::from_secs(4);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

type Page = Arc<Mutex<String>>;

pub struct Server {
    page: Page,
    _thread: Background,
}

impl Server {
    pub fn start(address: SocketAddr) -> Result<Self> {
        let start = || Self::serve_on(std::net::TcpListener::bind(address)?);
        let (server, bound) = start().map_err(|error| anyhow!("cannot serve metrics on {address}: {error}"))?;
        super::log::write(super::log::Level::Info, "listening", &format!("http://{bound}/metrics"));
        Ok(server)
    }

    fn serve_on(listener: std::net::TcpListener) -> io::Result<(Self, SocketAddr)> {
        let (page, address) = (Page::default(), listener.local_addr()?);
        listener.set_nonblocking(true)?;
        let thread =
            Background::start("metrics", async { TcpListener::from_std(listener).map(|it| serve(it, page.clone())) })?;
        Ok((Self { page, _thread: thread }, address))
    }

    pub fn publish(&self, text: String) {
        *self.page.lock().unwrap_or_else(PoisonError::into_inner) = text;
    }
}

async fn serve(listener: TcpListener, page: Page) {
    let places = Arc::new(Semaphore::new(MOST_CLIENTS));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        // A client that gets no answer asks again.
        let Ok(place) = Arc::clone(&places).try_acquire_owned() else { continue };
        let page = Arc::clone(&page);
        let service = service_fn(move |request| std::future::ready(Ok::<_, Infallible>(answer(&request, &page))));
        let connection = http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .max_buf_size(MOST_REQUEST_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        tokio::spawn(async move {
            let _ = tokio::time::timeout(CLIENT_TIME, connection).await;
            drop(place);
        });
    }
}

fn answer<B>(request: &Request<B>, page: &Page) -> Response<String> {
    let (status, kind, body) = match request.method() == Method::GET && request.uri().path() == "/metrics" {
        true => {
            (StatusCode::OK, super::metrics::CONTENT_TYPE, page.lock().unwrap_or_else(PoisonError::into_inner).clone())
        }
        false => (StatusCode::NOT_FOUND, "text/plain", "only GET /metrics is served\n".into()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpStream;

    use super::*;

    const SCRAPE: &str = "GET /metrics?x HTTP/1.1\r\nHost: localhost\r\n\r\n";

    fn start() -> (Server, SocketAddr) {
        let (server, address) = Server::serve_on(std::net::TcpListener::bind("127.0.0.1:0").unwrap()).unwrap();
        server.publish("the page".into());
        (server, address)
    }

    fn ask(address: SocketAddr, request: &str) -> String {
        let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), Vec::new());
        // A client that is refused has its connection reset.
        let _ = stream.write_all(request.as_bytes()).and_then(|()| stream.read_to_end(&mut answer));
        String::from_utf8(answer).unwrap()
    }

    #[test]
    fn only_a_scrape_of_a_sane_size_gets_the_page() {
        let (_server, address) = start();
        assert!(ask(address, SCRAPE).ends_with("\r\n\r\nthe page"));
        let large = SCRAPE.replace("localhost", &"x".repeat(4 * MOST_REQUEST_BYTES));
        for (request, status) in [(&SCRAPE.replace("GET", "PUT")[..], "404"), ("\0\r\n\r\n", "400"), (&large, "431")] {
            let answer = ask(address, request);
            assert!(answer.starts_with(&format!("HTTP/1.1 {status}")), "{answer}");
        }
    }

    #[test]
    fn silent_clients_are_few_and_are_sent_away() {
        let (_server, address) = start();
        let silent: Vec<_> = (0..MOST_CLIENTS).map(|_| TcpStream::connect(address).unwrap()).collect();
        assert_eq!(ask(address, SCRAPE), "");
        for mut stream in silent {
            stream.set_read_timeout(Some(CLIENT_TIME * 15)).unwrap();
            assert_eq!(stream.read(&mut [0]).unwrap(), 0);
        }
        assert!(ask(address, SCRAPE).ends_with("the page"));
    }
}
