//! As much of HTTP/1.1 as a scraper needs: one GET for each connection.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use khv_client::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{sleep, timeout};

use super::text::Page;

/// The most bytes of a request.
const LONGEST_REQUEST: usize = 16 << 10;
/// One more displaces the oldest, so that idle clients lock nobody out.
const MOST_CLIENTS: usize = 64;
/// How long a client may stay.
const PATIENCE: Duration = Duration::from_secs(60);

type Collector = Arc<Mutex<dyn Fn() -> Result<Page> + Send>>;

/// The whole response to a request. `collect` is called only if that asks for the metrics.
pub fn respond(request: &[u8], collect: impl FnOnce() -> Result<Page>) -> String {
    let line = request
        .split(|&byte| byte == b'\n')
        .next()
        .unwrap_or_default();
    let words: Vec<_> = line.trim_ascii_end().split(|&byte| byte == b' ').collect();
    let (status, body) = match words[..] {
        _ if !is_whole(request) => {
            let problem = format!("a request must end within {LONGEST_REQUEST} bytes\n");
            ("400 Bad Request", problem)
        }
        [b"GET" | b"HEAD", target, b"HTTP/1.0" | b"HTTP/1.1"] => {
            match target.split(|&byte| byte == b'?').next() {
                Some(b"/metrics") => match collect() {
                    Ok(page) => ("200 OK", page.to_string()),
                    Err(error) => ("500 Internal Server Error", format!("{error}\n")),
                },
                _ => ("404 Not Found", "the metrics are at /metrics\n".into()),
            }
        }
        [_, _, b"HTTP/1.0" | b"HTTP/1.1"] => ("405 Method Not Allowed", "use GET\n".into()),
        _ => ("400 Bad Request", "this is an HTTP/1.1 server\n".into()),
    };
    format!(
        "HTTP/1.1 {status}\r\nAllow: GET, HEAD\r\nConnection: close\r\nContent-Length: {}\r\n\
         Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n\r\n{}",
        body.len(),
        if words[0] == b"HEAD" { "" } else { &body },
    )
}

/// Whether the empty line after the headers has come.
fn is_whole(request: &[u8]) -> bool {
    let mut lines = request.split_inclusive(|&byte| byte == b'\n');
    lines.any(|line| matches!(line, b"\r\n" | b"\n"))
}

/// Answers clients for ever. Their requests are collected one at a time.
pub async fn serve(listener: TcpListener, collect: impl Fn() -> Result<Page> + Send + 'static) {
    let collector: Collector = Arc::new(Mutex::new(collect));
    let mut clients = VecDeque::<JoinHandle<_>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Short of descriptors or memory, the listener stays readable.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        clients.retain(|client| !client.is_finished());
        if clients.len() == MOST_CLIENTS {
            clients.pop_front().inspect(|oldest| oldest.abort());
        }
        let answering = timeout(PATIENCE, answer(stream, collector.clone()));
        clients.push_back(tokio::spawn(answering));
    }
}

async fn answer(mut stream: TcpStream, collector: Collector) -> io::Result<()> {
    let (mut request, mut input) = (Vec::new(), (&mut stream).take(LONGEST_REQUEST as u64));
    while !is_whole(&request) && input.read_buf(&mut request).await? != 0 {}
    let collect = collector.lock_owned().await;
    let response = spawn_blocking(move || respond(&request, &*collect)).await?;
    stream.write_all(response.as_bytes()).await
}
