//! The C examples against the Rust ones, the manual's C samples, and the library's calls from C.

mod programs;
#[path = "../../../anyrdma/tests/support/mod.rs"]
mod support;

use std::os::fd::AsFd;
use std::process::{Command, ExitCode};
use std::sync::Arc;

use anyrdma::Transport::{self, Iwarp, Roce, UserIwarp, UserRoce};
use anyrdma_userspace::Udmabuf;
use libtest_mimic::Arguments;
use programs::Language::{self, C11, Cpp17};
use programs::{Prefix, has, in_lab};
use support::{Server, complaint, example, home, missing, output, trial};

type Test = fn(&Prefix, Language, Transport);

const ECHO: &str = "examples/echo.c";
const KEY_VALUE: &str = "examples/key_value.c";
const CALLS: &str = "tests/lab_c/calls.c";
const ALL: &[Transport] = &[Roce, Iwarp, UserRoce, UserIwarp];

fn main() -> ExitCode {
    let tests: [(&str, Test, &[Language], &[Transport]); 6] = [
        ("echo_says_goodbye_where_it_can", echo, &[C11, Cpp17], ALL),
        (
            "key_value_serves_rust_clients",
            key_value,
            &[C11, Cpp17],
            ALL,
        ),
        ("the_manuals_samples_work", manual, &[C11], &[UserIwarp]),
        (
            "every_handshake_works",
            |it, _, on| passes(&mut calls(it, "handshakes", on)),
            &[C11],
            ALL,
        ),
        (
            "every_operation_works",
            |it, _, on| passes(&mut calls(it, "operations", on)),
            &[C11],
            ALL,
        ),
        (
            "misuse_is_an_error",
            |it, _, on| passes(&mut calls(it, "misuse", on)),
            &[C11],
            &[UserIwarp],
        ),
    ];
    let (prefix, mut trials) = (Arc::new(Prefix::new()), Vec::new());
    // Compiling is most of the work, and the lab's processor is emulated.
    if std::env::args().any(|it| it == "--build") {
        for (source, languages) in [
            (ECHO, &[C11, Cpp17][..]),
            (KEY_VALUE, &[C11, Cpp17]),
            (CALLS, &[C11]),
        ] {
            languages
                .iter()
                .for_each(|&language| drop(prefix.command(source, language, Roce)));
        }
        return ExitCode::SUCCESS;
    }
    let lacks_tools =
        (!["cc", "c++", "pkg-config"].into_iter().all(has)).then_some("needs g++ and pkg-config");
    for (name, test, languages, transports) in tests {
        for &language in languages {
            for &transport in transports {
                let (name, prefix) = (format!("{transport}::{language:?}::{name}"), prefix.clone());
                let run = move || test(&prefix, language, transport);
                trials.push(trial(name, missing(transport).or(lacks_tools), run));
            }
        }
    }
    let name = "user-iwarp::C11::a_dma_buf_is_a_source_and_a_target".into();
    let lacks_udmabuf = (!in_lab()).then_some("needs udmabuf: run scripts/test");
    trials.push(trial(name, lacks_udmabuf, {
        let prefix = prefix.clone();
        move || dma_buf(&prefix)
    }));

    let arguments = Arguments {
        test_threads: Some(1),
        ..Arguments::from_args()
    };
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn echo(prefix: &Prefix, language: Language, transport: Transport) {
    assert!(include_str!("../../examples/echo.c").lines().count() < 40);
    let mut server = Server::start(example("echo", transport, &["serve", home(transport)]));
    let mut client = prefix.command(ECHO, language, transport);
    let said = output(client.args([&server.address, "hello"]));
    let by_rust = output(&mut example("echo", transport, &[&server.address, "hello"]));
    assert!(
        said.starts_with("echoed: hello\n") && said == by_rust,
        "{said}"
    );
    let words = if matches!(transport, Roce | UserRoce) {
        " goodbye"
    } else {
        ""
    };
    assert_eq!(
        [server.line(), server.line()],
        [0; 2].map(|_| format!("parting words:{words}"))
    );
}

fn key_value(prefix: &Prefix, language: Language, transport: Transport) {
    let mut serve = prefix.command(KEY_VALUE, language, transport);
    serve.arg(home(transport));
    let server = Server::start(serve);
    let at = &server.address;
    let client = |arguments: &[&str]| example("key_value", transport, arguments);
    assert!(complaint(&mut client(&["get", at, "colour"])).contains("no such key"));
    assert_eq!(
        output(&mut client(&["put", at, "colour", "red"])),
        "stored\n"
    );
    assert_eq!(
        output(&mut client(&["put", at, "colour", "green"])),
        "stored\n"
    );
    // What is not a slot ends only the connection that sent it.
    complaint(&mut example("echo", transport, &[at, "hello"]));
    assert_eq!(output(&mut client(&["get", at, "colour"])), "green\n");
    assert!(server.terminate().success());
}

fn manual(prefix: &Prefix, language: Language, transport: Transport) {
    let sample = |name: &str, address: &str| {
        let mut command = prefix.command("tests/lab_c/manual.c", language, transport);
        command.args([name, address]);
        command
    };
    let server = Server::start(example("echo", transport, &["serve", home(transport)]));
    assert_eq!(output(&mut sample("greet", &server.address)), "hello\n");

    let server = Server::start(example("key_value", transport, &["serve", home(transport)]));
    output(&mut example(
        "key_value",
        transport,
        &["put", &server.address, "sky", "blue"],
    ));
    assert_eq!(output(&mut sample("fetch", &server.address)), "skyblue");

    let mut server = Server::start(sample("serve", home(transport)));
    let endpoint = anyrdma::Endpoint::new(transport).unwrap();
    let (options, offer) = Default::default();
    let connection = endpoint.connect(&server.address[..], &options, &offer, support::WAIT);
    connection
        .unwrap()
        .send(b"anybody there?", support::WAIT)
        .unwrap();
    assert_eq!(server.line(), "anybody there?");
}

fn dma_buf(prefix: &Prefix) {
    let dma_buf = Udmabuf::holding(b"left....").unwrap();
    let descriptor = dma_buf.as_fd().try_clone_to_owned().unwrap();
    passes(calls(prefix, "dma-buf", UserIwarp).stdin(descriptor));
    assert_eq!(dma_buf.contents().unwrap(), b"leftleft");
}

fn calls(prefix: &Prefix, group: &str, transport: Transport) -> Command {
    let mut command = prefix.command(CALLS, C11, transport);
    command.args([group, home(transport)]);
    command
}

fn passes(calls: &mut Command) {
    assert_eq!(
        output(calls),
        concat!("passed on ", env!("CARGO_PKG_VERSION"), "\n")
    );
}
