//! The server that the port tests upload. It is built static, because an image may have no other.
//!
//! Port 8000 speaks HTTP, 9000 echoes until it gets `bye`, and 9001 saves what it gets to `/tmp/received`.

use std::{
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    thread,
    time::Duration,
};

fn main() {
    let listen = |port, serve: fn(TcpStream) -> io::Result<()>| {
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                thread::spawn(move || serve(connection));
            }
        })
    };
    listen(9001, save);
    listen(9000, echo);
    listen(8000, http).join().unwrap();
}

fn echo(mut connection: TcpStream) -> io::Result<()> {
    let mut buffer = [0; 65536];
    loop {
        let length = connection.read(&mut buffer)?;
        if matches!(&buffer[..length], b"" | b"bye") {
            return Ok(());
        }
        connection.write_all(&buffer[..length])?;
    }
}

fn save(mut connection: TcpStream) -> io::Result<()> {
    io::copy(&mut connection, &mut fs::File::create("/tmp/receiving")?)?;
    fs::rename("/tmp/receiving", "/tmp/received")
}

fn http(mut connection: TcpStream) -> io::Result<()> {
    let (mut reader, mut head) = (BufReader::new(connection.try_clone()?), String::new());
    while reader.read_line(&mut head)? > 2 {}
    let header = |name: &str| head.lines().find_map(|line| line.strip_prefix(name)).unwrap_or("");
    match head.split(' ').nth(1).unwrap_or("") {
        "/body" => {
            let length = header("Content-Length: ").parse().unwrap_or(0);
            write!(connection, "HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n")?;
            io::copy(&mut reader.take(length), &mut connection).map(drop)
        }
        "/events" => {
            write!(connection, "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")?;
            while write!(connection, "event: tick\ndata: 1\n\n").is_ok() {
                thread::sleep(Duration::from_millis(50));
            }
            fs::write("/tmp/hung-up", "")
        }
        "/socket" => {
            let protocol = header("Upgrade: ");
            write!(
                connection,
                "HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: {protocol}\r\n\r\n"
            )?;
            echo(connection)
        }
        "/overreach" => write!(
            connection,
            "HTTP/1.0 418 Teapot\r\nLocation: /login\r\nContent-Security-Policy: default-src *\r\n\
             Set-Cookie: sandgate_session=x\r\nSet-Cookie: app=1\r\nService-Worker-Allowed: /\r\n\r\n"
        ),
        "/garbage" => write!(connection, "SSH-2.0\r\n"),
        "/short" => write!(connection, "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf"),
        _ => write!(connection, "HTTP/1.1 200 OK\r\n\r\n{head}"),
    }
}
